package kcm

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
)

// admissionSuspicion is how long an object may be missing before a dry run checks whether
// admission refuses it.
const admissionSuspicion = 300 * time.Millisecond

// A bootstrapObject is something that a controller sets up without being asked.
type bootstrapObject struct {
	what    string
	present func() (bool, error)
	dryRun  func(context.Context) error
}

// awaitSetUp waits for what the controllers set up when they start.
func awaitSetUp(ctx context.Context, client *kube.Client, selection controllers.Selection, logger *logging.Logger) error {
	var objects []bootstrapObject
	if selection.Has(controllers.ClusterRoleAggregation) {
		objects = append(objects, aggregatedRoles(ctx, client))
	}
	if selection.Has(controllers.ServiceAccount) || selection.Has(controllers.RootCAPublisher) {
		namespaces, err := client.CoreV1().Namespaces().List(ctx, metav1.ListOptions{FieldSelector: "status.phase=Active"})
		if err != nil {
			return err
		}
		for _, namespace := range namespaces.Items {
			objects = append(objects, namespaceObjects(ctx, client, selection.Has, namespace.Name)...)
		}
	}
	// The suite serves no webhook yet, so it is no use waiting for one that does not answer.
	for i, p := range objects {
		objects[i].dryRun = func(ctx context.Context) error { return client.Probe(ctx, p.dryRun) }
	}
	return awaitObjects(ctx, objects, logger)
}

// AwaitNamespace waits for what the running controllers put into a new namespace.
func AwaitNamespace(ctx context.Context, client *kube.Client, runs func(controller string) bool, namespace string, logger *logging.Logger) error {
	return awaitObjects(ctx, namespaceObjects(ctx, client, runs, namespace), logger)
}

// awaitObjects waits for the objects concurrently, so that a hanging webhook delays it only once.
func awaitObjects(ctx context.Context, objects []bootstrapObject, logger *logging.Logger) error {
	var group errgroup.Group
	for _, p := range objects {
		group.Go(func() error { return p.await(ctx, logger) })
	}
	return group.Wait()
}

func (p bootstrapObject) await(ctx context.Context, logger *logging.Logger) error {
	began := time.Now()
	err := kube.Poll(ctx, func() (bool, error) {
		if present, err := p.present(); present || err != nil || time.Since(began) < admissionSuspicion {
			return present, err
		}
		err := p.dryRun(ctx)
		if kube.RefusedByAdmission(err) {
			logger.Info("not waiting for "+p.what+", which admission refuses", "reason", printable.Line(err.Error()))
			return true, nil
		}
		return false, nil
	})
	if err != nil {
		return fmt.Errorf("wait for %s: %w", p.what, cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

func namespaceObjects(ctx context.Context, client *kube.Client, runs func(string) bool, namespace string) []bootstrapObject {
	dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	inNamespace := func(kind, name string, create func(context.Context, metav1.ObjectMeta) error) bootstrapObject {
		return bootstrapObject{
			what: kind + " " + kube.QualifiedName(namespace, name),
			present: func() (bool, error) {
				_, exists, err := client.Get(ctx, kube.Core(kind, true), namespace, name, "")
				return exists, err
			},
			dryRun: func(ctx context.Context) error { return create(ctx, metav1.ObjectMeta{Name: name}) },
		}
	}
	var objects []bootstrapObject
	if runs(controllers.ServiceAccount) {
		objects = append(objects, inNamespace("ServiceAccount", kube.DefaultAccount, func(ctx context.Context, meta metav1.ObjectMeta) error {
			_, err := client.CoreV1().ServiceAccounts(namespace).Create(ctx, &corev1.ServiceAccount{ObjectMeta: meta}, dryRun)
			return err
		}))
	}
	if runs(controllers.RootCAPublisher) {
		objects = append(objects, inNamespace("ConfigMap", kube.RootCAName, func(ctx context.Context, meta metav1.ObjectMeta) error {
			_, err := client.CoreV1().ConfigMaps(namespace).Create(ctx, &corev1.ConfigMap{ObjectMeta: meta}, dryRun)
			return err
		}))
	}
	return objects
}

func aggregatedRoles(ctx context.Context, client *kube.Client) bootstrapObject {
	roles := client.RbacV1().ClusterRoles()
	var behind *rbacv1.ClusterRole
	return bootstrapObject{
		what: "the aggregated ClusterRoles",
		present: func() (bool, error) {
			list, err := roles.List(ctx, metav1.ListOptions{})
			if err != nil {
				return false, err
			}
			for i := range list.Items {
				if behind = &list.Items[i]; !rbac.Aggregated(*behind, list.Items) {
					return false, nil
				}
			}
			return true, nil
		},
		dryRun: func(ctx context.Context) error {
			_, err := roles.Update(ctx, behind, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
			return err
		},
	}
}
