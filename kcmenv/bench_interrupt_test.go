package kcmenv_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// A summaryReader is a test that reads from Interrupt's summary how many cases have been tested.
type summaryReader struct {
	*testing.B
	cases int
}

func (s *summaryReader) Logf(format string, args ...any) {
	var placed, planned int
	if _, err := fmt.Sscanf(fmt.Sprintf(format, args...), "kcmtest.Interrupt: %d of %d cases end", &placed, &planned); err == nil {
		s.cases = placed
	}
}

// perCase returns the time of a whole call, with its undisturbed runs, divided by the number of its cases.
func perCase(b *testing.B, env *kcmenv.Environment, scenario func(namespace string)) time.Duration {
	t := &summaryReader{B: b}
	took := timed(func() { kcmtest.Interrupt(t, env, scenario) })
	if t.cases == 0 {
		b.Fatal("no case has passed")
	}
	return took / time.Duration(t.cases)
}

// editingApp returns a scenario that creates an app, changes it some times, and deletes it.
func editingApp(b *testing.B, env *kcmenv.Environment, edits int) func(string) {
	c := kit.NewClient(b, env.Config)
	return func(namespace string) {
		object := c.Add(app(namespace, "app", "0"))
		kcmtest.Settle(b, env)
		for edit := range edits {
			c.Merge(object, fmt.Sprintf(`{"metadata":{"labels":{"version":"%d"}}}`, edit+1))
			kcmtest.Settle(b, env)
		}
		c.Remove(object)
	}
}

func BenchmarkInterruptCase(b *testing.B) {
	env := settled(b, 1, 0)
	compare(b, func() time.Duration { return perCase(b, env, editingApp(b, env, 1)) }, func() time.Duration { return startOnly(b, &envtest.Environment{}) })
}

// BenchmarkInterruptGrowth compares a case of a scenario that has four times as many with one of the shorter.
// The reconcile's writes are what is multiplied, as in an operator with more children.
func BenchmarkInterruptGrowth(b *testing.B) {
	env := &kcmenv.Environment{CRDs: manyCRDs(1)}
	c := kit.NewClient(b, kcmtest.Start(b, env))
	runChildren(b, env, func(owner client.Object) (children []client.Object) {
		for n := range len(owner.GetLabels()["version"]) {
			children = append(children, kit.ConfigMap(owner.GetNamespace(), fmt.Sprint("child-", n)))
		}
		return children
	})
	with := func(version string) func() time.Duration {
		return func() time.Duration {
			return perCase(b, env, func(namespace string) { c.Add(app(namespace, "app", version)) })
		}
	}
	compare(b, with("xxxxxxxxxxxxxxxx"), with("xxxx"))
}

// BenchmarkInterruptPods compares a case with an ordinary test of the same scenario, and with the scenario alone.
func BenchmarkInterruptPods(b *testing.B) {
	env := &kcmenv.Environment{CRDs: manyCRDs(1), Nodes: 3}
	c := kit.NewClient(b, kcmtest.Start(b, env))
	runChildren(b, env, func(owner client.Object) []client.Object {
		return []client.Object{kit.Service(owner.GetNamespace(), "db"), kit.StatefulSet(owner.GetNamespace(), "db", 3)}
	})
	scenario := func(namespace string) {
		c.Add(app(namespace, "app", "1"))
		kcmtest.Settle(b, env)
	}
	// One test is too short to be timed by itself.
	const tests = 10
	ordinary := func() (whole, alone time.Duration) {
		whole = timed(func() {
			for n := range tests {
				inRound(b, b, fmt.Sprint(n), func(t kcmtest.T) {
					namespace := kcmtest.Namespace(t, env)
					alone += timed(func() { scenario(namespace) })
				})
			}
		})
		return whole / tests, alone / tests
	}
	var cases, scenarios time.Duration
	compare(b, func() time.Duration {
		took := perCase(b, env, scenario)
		cases += took
		return took
	}, func() time.Duration {
		whole, alone := ordinary()
		scenarios += alone
		return whole
	})
	b.ReportMetric(cases.Seconds()/scenarios.Seconds(), "ratio-to-scenario")
}

// runChildren runs an operator that gives each app some children, and notes how many of its replicas are ready.
func runChildren(b *testing.B, env *kcmenv.Environment, childrenOf func(client.Object) []client.Object) {
	kcmtest.Manager(b, env, nil, ctrl.Options{}, func(mgr ctrl.Manager) error {
		c := mgr.GetClient()
		builder := ctrl.NewControllerManagedBy(mgr).For(app("", "", "")).Owns(&corev1.ConfigMap{}).Owns(&corev1.Service{}).Owns(&appsv1.StatefulSet{})
		return builder.Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			owner := app("", "", "")
			if err := c.Get(ctx, request.NamespacedName, owner); err != nil {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			var ready int32
			for _, child := range childrenOf(owner) {
				if _, err := ctrl.CreateOrUpdate(ctx, c, child, func() error { return ctrl.SetControllerReference(owner, child, c.Scheme()) }); err != nil {
					return ctrl.Result{}, err
				}
				if set, isSet := child.(*appsv1.StatefulSet); isSet {
					ready = set.Status.ReadyReplicas
				}
			}
			return ctrl.Result{}, c.Patch(ctx, owner, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"status":{"ready":%d}}`, ready)))
		}))
	})
}
