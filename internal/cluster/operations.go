package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// WaitForDeletion waits until the objects are gone, or says why they are not.
func (c *Cluster) WaitForDeletion(ctx context.Context, objects ...client.Object) error {
	return c.waited(c.explainer().WaitForDeletion(ctx, c.scheme, objects...))
}

// WaitForReady waits until the objects are ready, or says why they are not.
func (c *Cluster) WaitForReady(ctx context.Context, objects ...client.Object) error {
	return c.explainer().WaitForReady(ctx, c.scheme, objects...)
}

// DeleteAndWait deletes an object, and waits for it and for the dependents that are deleted
// with it.
func (c *Cluster) DeleteAndWait(ctx context.Context, object client.Object, options metav1.DeleteOptions) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	orphaning := ptr.Deref(options.OrphanDependents, ptr.Deref(options.PropagationPolicy, "") == metav1.DeletePropagationOrphan) //nolint:staticcheck // Raw options may have it.
	if !orphaning && options.PropagationPolicy == nil {
		// A Job and a ReplicationController would orphan their pods by default.
		options.PropagationPolicy, options.OrphanDependents = ptr.To(metav1.DeletePropagationBackground), nil //nolint:staticcheck // The API server refuses both together.
	}
	family, err := c.explainer().FamilyOf(ctx, c.scheme, object, !orphaning)
	if family == nil {
		return err
	}
	if err := c.client.Delete(ctx, family.Root, options); err != nil {
		return fmt.Errorf("delete %s: %w", family.Root, printable.Error(err))
	} else if len(options.DryRun) > 0 {
		return nil
	}
	err = family.Wait(ctx)
	for _, unlisted := range family.Unlisted {
		c.logger.Warn(unlisted, "DeleteAndWait cannot see, or wait for, any "+unlisted.Kind.GroupResource().String())
	}
	return c.waited(err)
}

// waited finishes a wait for deletion, and returns the wait's error. It catches up with the
// audit log, so that what the controllers did is logged before the wait returns.
func (c *Cluster) waited(err error) error {
	c.record.CatchUp()
	if stuck := (explain.StuckError{}); errors.As(err, &stuck) && c.Foreign() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.explained = append(c.explained, stuck.Explained...)
	}
	return err
}

// Reset removes what was created since Start.
func (c *Cluster) Reset(ctx context.Context) error {
	if c.Foreign() {
		return errors.New("refusing to reset an existing cluster, which holds what others created; give each test its own kcmtest.Namespace")
	} else if c.guest != nil {
		return c.guest.Reset(ctx)
	}
	return c.finisher.Reset(ctx, c.baseline)
}

// Denials returns what RBAC has refused.
func (c *Cluster) Denials() ([]rbac.Denial, error) {
	if off := c.log.Off(); off != nil {
		return nil, fmt.Errorf("denials cannot be observed, because %w", off)
	}
	broken := c.log.Check(context.Background(), c.client)
	denials := c.denials.Since(time.Time{})
	if err := cmp.Or(c.log.Lost(), broken); err != nil {
		return denials, fmt.Errorf("some denials cannot be observed: %w", err)
	}
	return denials, nil
}

// AccountConfig returns a config that acts as a service account.
func (c *Cluster) AccountConfig(ctx context.Context, account types.NamespacedName, manifests []string) (*rest.Config, error) {
	return rbac.Request{
		Account: account, Manifests: manifests, Client: c.client, Config: c.server.Admin,
		Aggregates: c.runs(ctx, controllers.ClusterRoleAggregation),
	}.AccountConfig(ctx)
}

// runs reports whether a controller that sets things up, such as the service account
// controller, is running. On a cluster that kcmenv did not start, the only evidence is what
// the controller has set up before.
func (c *Cluster) runs(ctx context.Context, controller string) bool {
	if !c.Foreign() {
		return c.status(controller).Runs()
	}
	if controller == controllers.ClusterRoleAggregation {
		view, err := c.client.RbacV1().ClusterRoles().Get(ctx, "view", metav1.GetOptions{})
		return err == nil && len(view.Rules) > 0
	}
	kind, name := kube.Core("ConfigMap", true), kube.RootCAName
	if controller == controllers.ServiceAccount {
		kind, name = kube.Core("ServiceAccount", true), kube.DefaultAccount
	}
	_, exists, _ := c.client.Get(ctx, kind, metav1.NamespacePublic, name, "")
	return exists
}

// CreateNamespace creates a namespace with a generated name.
func (c *Cluster) CreateNamespace(ctx context.Context, prefix string) (*corev1.Namespace, error) {
	namespace, err := c.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: prefix}}, metav1.CreateOptions{})
	if err == nil && c.guest != nil {
		err = c.guest.ClaimNamespace(namespace.Name)
	}
	return namespace, err
}

// AwaitNamespace waits for what the controllers put into a new namespace.
func (c *Cluster) AwaitNamespace(ctx context.Context, name string) error {
	return kcm.AwaitNamespace(ctx, c.client, func(controller string) bool { return c.runs(ctx, controller) }, name, c.logger)
}

// RemoveNamespace deletes a namespace and waits until it is gone. On a cluster that kcmenv started,
// it empties and finalizes the namespace without waiting for the namespace controller.
func (c *Cluster) RemoveNamespace(ctx context.Context, namespace *corev1.Namespace) error {
	o := kube.Object{Kind: kube.NamespaceKind(), ObjectMeta: namespace.ObjectMeta}
	if err := c.client.Delete(ctx, o, metav1.DeleteOptions{}); err != nil {
		return err
	}
	if c.guest != nil {
		if err := c.guest.Sweep(o); err != nil {
			return err
		}
	} else if !c.Foreign() {
		c.finisher.Sweep(o)
	}
	return c.WaitForDeletion(ctx, namespace)
}

// Reporter returns the Reporter that writes the reports for failed tests.
func (c *Cluster) Reporter() *report.Reporter { return c.reporter }
