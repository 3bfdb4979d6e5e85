package kcmtest_test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// counting is in a hot loop. The pause spares the other tests' CPU time.
func counting(p pass) error {
	time.Sleep(25 * time.Millisecond)
	return p.set("count", p.number("count")+1)
}

// Each of these takes five seconds, so they run side by side, as one test's neighbours would.
func TestAnOperatorThatDoesNotSettleIsNamedAndHoldsUpNoOtherTest(t *testing.T) {
	t.Parallel()
	env, c := useBasic(t)
	writing := func(value int) reconciler {
		return once(func(p pass) error {
			time.Sleep(25 * time.Millisecond)
			return p.set("fought-over", value)
		})
	}
	cases := map[string]struct {
		reconcilers []reconciler
		want        []string
	}{
		"failing": {
			[]reconciler{once(func(p pass) error { return p.Create(p.ctx, kit.ConfigMap(p.cm.Namespace, "Not_Valid")) })},
			[]string{`controller "c0" has failed`, "times to reconcile ConfigMap NS/it", `"Not_Valid" is invalid`},
		},
		"looping": {
			[]reconciler{once(counting)},
			[]string{`controller "c0" is in a hot loop`, "ConfigMap NS/it has changed", `data.count (last from "`, `written by controller "c0"`},
		},
		"fighting": {
			[]reconciler{writing(1), writing(2)},
			[]string{"data.fought-over", `written by controller "c0" and controller "c1"`},
		},
		"stepping for ever": {
			[]reconciler{func(p pass) (ctrl.Result, error) {
				secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: p.cm.Namespace, GenerateName: "again-"}}
				return ctrl.Result{RequeueAfter: 200 * time.Millisecond}, p.Create(p.ctx, secret)
			}},
			[]string{"is in a hot loop", `controller "c0" has created`, "objects of kind Secret"},
		},
		"rotating a secret": {
			[]reconciler{func(p pass) (ctrl.Result, error) {
				secret := &corev1.Secret{ObjectMeta: kit.Meta(p.cm.Namespace, "it")}
				rotated := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"stringData":{"password":"hunter%d"}}`, p.n))
				return ctrl.Result{RequeueAfter: 200 * time.Millisecond}, errors.Join(p.addChild(), p.Patch(p.ctx, secret, rotated))
			}},
			[]string{`data.password, written by controller "c0"`},
		},
	}
	fixtures, ended := map[string]*fixture{}, make(chan struct{})
	for name, test := range cases {
		f := fixtureOn(t, env, c, "TestUnsettled-"+name)
		f.start(test.reconcilers...)
		fixtures[name] = f
		go func() {
			defer func() { ended <- struct{}{} }()
			kcmtest.Settle(f.user, env)
		}()
	}
	sound := fixtureOn(t, env, c, "TestSound")
	sound.start(once(pass.addChild))
	sound.settle()
	sound.WantPresent(sound.child())
	sound.wantRuns(1)

	for range cases {
		<-ended
	}
	for name, f := range fixtures {
		told := f.wantFailure("kcmtest.Settle: the operator does not settle")
		kit.WantText(t, strings.ReplaceAll(told, f.ns, "NS"), cases[name].want...)
		wantNone(t, told, "aHVudGVy", "hunter")
		f.user.end()
	}
}

func dereference(cm *corev1.ConfigMap) bool { return *cm.Immutable }

func TestAPanicFailsSettleEvenIfARetryCuresIt(t *testing.T) {
	f := newFixture(t)
	f.start(once(func(p pass) error {
		if p.n == 1 && dereference(p.cm) {
			return errors.New("not reached")
		}
		return nil
	}))
	told := f.wantUnsettled(`controller "c0" has panicked once while reconciling ConfigMap `+f.ns+"/it", "nil pointer", "kcmtest_test.dereference (", "unsettled_test.go:")
	wantNone(t, told, "runtime.gopanic", "controller-runtime", "internal/operator")
	f.settle()
}

func TestRestartDoesNotHideAPanic(t *testing.T) {
	f := newFixture(t)
	f.start(once(func(p pass) error {
		if p.n == 1 {
			panic("before the restart")
		}
		return nil
	}))
	f.awaitRuns(2)
	kcmtest.Restart(f.user, f.env)
	f.wantFailure("panic: before the restart")
}

func blockUntil(release <-chan struct{}) { <-release }

func TestASlowReconcileIsShownWithItsStack(t *testing.T) {
	f := newFixture(t)
	release := make(chan struct{})
	defer close(release)
	f.start(once(func(pass) error {
		blockUntil(release)
		return nil
	}))
	kit.Eventually(t, func() error { return kit.Unless(f.runs.Load() > 0, "no reconcile has begun") })
	f.user.deadline = time.Now()
	f.wantUnsettled(`controller "c0" has been reconciling ConfigMap `+f.ns+"/it", "kcmtest_test.blockUntil", "unsettled_test.go:")
	f.user.deadline = time.Time{}
}

// account returns the config of an account that has some verbs on ConfigMaps, and no other rights.
func (f *fixture) account(verbs string) *rest.Config {
	role := kit.WriteFile(f.t, filepath.Join(f.t.TempDir(), "role.yaml"), fmt.Sprintf(`
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: %[1]s}, rules: [{apiGroups: [""], resources: [configmaps], verbs: [%[2]s]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: %[1]s}, roleRef: {kind: ClusterRole, name: %[1]s},
 subjects: [{kind: ServiceAccount, name: operator, namespace: %[1]s}]}`, f.ns, verbs))
	config, err := f.env.ServiceAccountConfig(f.t.Context(), types.NamespacedName{Namespace: f.ns, Name: "operator"}, role)
	kit.Must(f.t, err)
	return config
}

func TestADenialFailsSettleWithTheRuleToAdd(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		verbs string
		do    func(pass) error
		want  string
	}{
		"a missing watch": {"list", func(pass) error { return nil }, `resources: ["configmaps"], verbs: ["watch"]`},
		"a read that blocks on its cache": {"list, watch", func(p pass) error {
			return p.List(p.ctx, &corev1.SecretList{})
		}, `resources: ["secrets"], verbs: ["list"]`},
		"an error that is swallowed": {"list, watch", func(p pass) error {
			_ = p.addChild()
			return nil
		}, `resources: ["secrets"], verbs: ["create"]`},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.config = f.account(test.verbs)
			f.start(once(test.do))
			f.wantUnsettled("RBAC refuses the operator", test.want)
		})
	}
}

func TestAControllerThatCannotBeWatchedIsNeverIdle(t *testing.T) {
	t.Parallel()
	nothing := reconcile.Func(func(context.Context, ctrl.Request) (ctrl.Result, error) { return ctrl.Result{}, nil })
	for name, test := range map[string]struct {
		setup func(ctrl.Manager) error
		want  string
	}{
		"a request type of its own": {setup: func(mgr ctrl.Manager) error {
			byName := handler.TypedEnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []string { return []string{o.GetName()} })
			return builder.TypedControllerManagedBy[string](mgr).Named("typed").Watches(&corev1.ConfigMap{}, byName).
				Complete(reconcile.TypedFunc[string](func(context.Context, string) (ctrl.Result, error) { return ctrl.Result{}, nil }))
		}, want: `controller "typed" cannot be watched`},
		"an unmanaged one": {setup: func(mgr ctrl.Manager) error {
			c, err := controller.NewUnmanaged("unmanaged", controller.Options{Reconciler: nothing, SkipNameValidation: ptr.To(true)})
			if err != nil {
				return err
			}
			_, err = mgr.GetCache().GetInformer(context.Background(), &corev1.ConfigMap{})
			return errors.Join(err, c.Watch(source.Kind[client.Object](mgr.GetCache(), &corev1.ConfigMap{}, &handler.EnqueueRequestForObject{})),
				mgr.Add(manager.RunnableFunc(c.Start)))
		}, want: "was not given to the manager itself"},
		"a missing CRD": {setup: func(mgr ctrl.Manager) error {
			return ctrl.NewControllerManagedBy(mgr).For(kit.Custom("Missing", "", "")).Complete(nothing)
		}, want: "CRDDirectoryPaths"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			kcmtest.Manager(f.user, f.env, nil, ctrl.Options{}, test.setup)
			// An unmanaged controller shows only once it has started.
			kit.Eventually(t, func() error {
				kcmtest.Settle(f.user, f.env)
				return kit.Unless(f.user.failed, "it counts as idle")
			})
			f.wantFailure(test.want)
		})
	}
}

func TestSettleRefusesAClusterThatItCannotSee(t *testing.T) {
	f := newFixture(t)
	existing := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: f.env.Config}
	kcmtest.Start(t, existing)
	kcmtest.Settle(f.user, existing)
	f.wantFailure("existing cluster", "kcmenv up")
}
