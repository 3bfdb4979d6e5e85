//go:build unix

package main

import (
	"context"
	"sync/atomic"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// attachedSettling has two suites, each with a manager that gives a Secret named "web" a Deployment.
func attachedSettling(t *testing.T, host upped) {
	var reconciles [2]atomic.Int32
	var envs [2]kcmenv.Environment
	for i := range envs {
		attachTo(t, host.config, &envs[i])
		kcmtest.Manager(t, &envs[i], nil, ctrl.Options{}, func(mgr ctrl.Manager) error {
			return ctrl.NewControllerManagedBy(mgr).For(&corev1.Secret{}).Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
				if request.Name != "web" {
					return ctrl.Result{}, nil
				}
				reconciles[i].Add(1)
				_ = mgr.GetClient().Create(ctx, kit.Deployment(request.Namespace, "web", 3)) // The test looks for it.
				return ctrl.Result{}, nil
			}))
		})
	}
	c, ns := kit.NewClient(t, host.config), kcmtest.Namespace(t, &envs[0])
	c.Add(&corev1.Secret{ObjectMeta: kit.Meta(ns, "web")})
	kcmtest.Settle(t, &envs[0])
	var web appsv1.Deployment
	kit.Must(t, c.Get(t.Context(), client.ObjectKey{Namespace: ns, Name: "web"}, &web))
	kcmtest.Settle(t, &envs[1])
	if own, others := reconciles[0].Load(), reconciles[1].Load(); web.Status.AvailableReplicas != 3 || own != 1 || others != 0 {
		t.Errorf("%d pods are available, after %d reconciles by the suite's manager and %d by the other's", web.Status.AvailableReplicas, own, others)
	}
}
