package kcmtest_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// This needs each of the fields that kcmenv finds in controller-runtime by reflection.
func TestDriftInControllers(t *testing.T) {
	f := newFixture(t)
	f.start(func(p pass) (ctrl.Result, error) { return ctrl.Result{RequeueAfter: time.Hour}, p.addChild() })
	kcmtest.Requeue(f.user, f.env)
	f.wantPassing()
	f.wantRuns(2)
	f.Remove(f.child())
	kit.WantText(t, f.report(), "last reconciled ConfigMap "+f.ns+"/it", "watches secrets")

	blind := fixtureOn(t, f.env, f.Client, "TestBlind")
	blind.options.NewCache = func(config *rest.Config, _ cache.Options) (cache.Cache, error) {
		return cache.New(config, cache.Options{})
	}
	blind.run(once(pass.addChild))
	blind.wantUnsettled(`controller "c0" cannot be watched`)
}

func TestDriftInWatchesThatAReconcileAdds(t *testing.T) {
	env, c := useBasic(t)
	f := fixtureOn(t, env, c, t.Name())
	var found atomic.Bool
	kcmtest.Manager(f.user, f.env, nil, ctrl.Options{}, func(mgr ctrl.Manager) (err error) {
		var c controller.Controller
		c, err = ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Build(reconcile.Func(func(_ context.Context, request ctrl.Request) (ctrl.Result, error) {
			found.CompareAndSwap(false, request.Name == "referred-to")
			if request.Name != "it" {
				return ctrl.Result{}, nil
			}
			return ctrl.Result{}, c.Watch(source.Kind[client.Object](mgr.GetCache(), &corev1.Secret{}, &handler.EnqueueRequestForObject{}))
		}))
		return err
	})
	f.Add(&corev1.Secret{ObjectMeta: kit.Meta(f.ns, "referred-to")})
	f.settle()
	f.Add(f.it())
	f.settle()
	if !found.Load() {
		t.Error("the new watch has not led to a reconcile")
	}
}
