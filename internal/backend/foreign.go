package backend

import (
	"context"
	"errors"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// Foreign returns the Backend of a cluster that kcmenv did not start. The only change that it can
// make is to apply the roles that the caller asks for.
func Foreign(client *kube.Client, podsFirst bool) Backend {
	return foreign{client: client, grants: rbac.NewGrants(client), podsFirst: podsFirst}
}

type foreign struct {
	client    *kube.Client
	grants    *rbac.Grants
	podsFirst bool
}

func (f foreign) Features() Features { return Features{Foreign: true, PodsFirst: f.podsFirst} }

func (foreign) Status(controller string) controllers.Status {
	return controllers.Status{Controller: controller, State: controllers.Working}
}

// SetsUp has no evidence other than what the controller has set up before.
func (f foreign) SetsUp(ctx context.Context, controller string) bool {
	if controller == controllers.ClusterRoleAggregation {
		view, err := f.client.RbacV1().ClusterRoles().Get(ctx, "view", metav1.GetOptions{})
		return err == nil && len(view.Rules) > 0
	}
	kind, name := kube.Core("ConfigMap", true), kube.RootCAName
	if controller == controllers.ServiceAccount {
		kind, name = kube.Core("ServiceAccount", true), kube.DefaultAccount
	}
	_, exists, _ := f.client.Get(ctx, kind, metav1.NamespacePublic, name, "")
	return exists
}

func (foreign) StartControllers(context.Context, config.Config) error { return ErrExisting }
func (foreign) StopControllers() error                                { return nil }
func (foreign) PauseCollector(context.Context) error                  { return ErrNoManager }
func (foreign) ResumeCollector(context.Context) error                 { return ErrNoManager }

// Sweep leaves the namespace to the cluster's own controller.
func (foreign) Sweep(context.Context, kube.Object) error { return nil }

func (foreign) Steer(context.Context, nodes.Wish) error {
	return errors.New("kcmenv does not simulate the nodes of an existing cluster; unset UseExistingCluster and USE_EXISTING_CLUSTER, and set Nodes or KCM_NODES")
}

func (f foreign) Grant(ctx context.Context, grant rbac.Grant) error {
	_, err := f.grants.Apply(ctx, 0, grant)
	return err
}

func (foreign) Install(context.Context, sweep.Webhooks) error { return nil }
func (foreign) TakeBaseline(context.Context) error            { return nil }

func (foreign) Reset(context.Context) error {
	return errors.New("refusing to reset an existing cluster, which holds what others created; give each test its own kcmtest.Namespace")
}

func (foreign) Activity(context.Context, activity.Query) (activity.Activity, error) {
	return activity.Activity{}, errors.New("kcmenv cannot see what the controllers of an existing cluster are doing; " +
		`unset UseExistingCluster and USE_EXISTING_CLUSTER, or start the cluster with "kcmenv up"`)
}

func (foreign) Claim(context.Context, string) error      { return nil }
func (foreign) ClaimedByOthers(context.Context) []string { return nil }
