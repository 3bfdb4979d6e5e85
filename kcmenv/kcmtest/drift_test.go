package kcmtest_test

import (
	"testing"
	"time"

	ctrl "sigs.k8s.io/controller-runtime"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/cache"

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
