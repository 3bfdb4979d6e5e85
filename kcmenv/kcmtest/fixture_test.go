package kcmtest_test

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// A fixture is a user's test, with a namespace of its own, whose operator reconciles ConfigMaps.
type fixture struct {
	kit.Client
	t    *testing.T
	user *usersTest
	env  *kcmenv.Environment
	ns   string

	// These may be set before run.
	config  *rest.Config
	options ctrl.Options
	build   func(*builder.Builder)

	runs, setUps atomic.Int32
}

// newFixture makes the test a parallel one.
func newFixture(t *testing.T) *fixture {
	t.Parallel()
	env, c := useBasic(t)
	return fixtureOn(t, env, c, t.Name())
}

func fixtureOn(t *testing.T, env *kcmenv.Environment, c kit.Client, name string) *fixture {
	f := &fixture{Client: c, t: t, user: &usersTest{name: name}, env: env, build: func(*builder.Builder) {}}
	t.Cleanup(f.user.end)
	f.ns = kcmtest.Namespace(f.user, env)
	return f
}

// A pass is one reconcile of a ConfigMap that exists.
type pass struct {
	client.Client
	ctx context.Context //nolint:containedctx // It keeps the reconcilers short.
	cm  *corev1.ConfigMap
	// n counts the reconciles so far, from 1.
	n int32
}

// set writes one key of the ConfigMap.
func (p pass) set(key string, value int) error {
	return p.Patch(p.ctx, p.cm, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"data":{%q:"%d"}}`, key, value)))
}

func (p pass) number(key string) int {
	number, _ := strconv.Atoi(p.cm.Data[key])
	return number
}

// addChild creates a Secret that the ConfigMap owns, unless it exists.
func (p pass) addChild() error {
	child := &corev1.Secret{ObjectMeta: kit.Meta(p.cm.Namespace, p.cm.Name)}
	if err := ctrl.SetControllerReference(p.cm, child, p.Scheme()); err != nil {
		return err
	}
	return client.IgnoreAlreadyExists(p.Create(p.ctx, child))
}

type reconciler = func(pass) (ctrl.Result, error)

// once makes a reconciler of a function that asks for no timer.
func once(do func(pass) error) reconciler {
	return func(p pass) (ctrl.Result, error) { return ctrl.Result{}, do(p) }
}

// run runs a manager with a controller for each reconciler, named "c0", "c1" and so on. They deal only
// with ConfigMaps that have the label "operated".
func (f *fixture) run(reconcilers ...reconciler) ctrl.Manager {
	mgr := kcmtest.Manager(f.user, f.env, f.config, f.options, func(mgr ctrl.Manager) error {
		f.setUps.Add(1)
		for i, do := range reconcilers {
			b := ctrl.NewControllerManagedBy(mgr).Named(fmt.Sprint("c", i)).For(&corev1.ConfigMap{})
			f.build(b)
			err := b.Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
				cm := &corev1.ConfigMap{}
				if err := mgr.GetClient().Get(ctx, request.NamespacedName, cm); err != nil || cm.Labels["operated"] == "" {
					return ctrl.Result{}, client.IgnoreNotFound(err)
				}
				return do(pass{Client: mgr.GetClient(), ctx: ctx, cm: cm, n: f.runs.Add(1)})
			}))
			if err != nil {
				return err
			}
		}
		return nil
	})
	f.wantPassing()
	return mgr
}

// it returns the ConfigMap that the operator reconciles.
func (f *fixture) it() *corev1.ConfigMap {
	cm := kit.ConfigMap(f.ns, "it")
	cm.Labels = map[string]string{"operated": "true"}
	return cm
}

func (f *fixture) child() *corev1.Secret { return &corev1.Secret{ObjectMeta: kit.Meta(f.ns, "it")} }

// start runs the reconcilers, and creates the ConfigMap.
func (f *fixture) start(reconcilers ...reconciler) {
	f.run(reconcilers...)
	f.Add(f.it())
}

func (f *fixture) settle() {
	f.t.Helper()
	kcmtest.Settle(f.user, f.env)
	f.wantPassing()
}

func (f *fixture) wantPassing() {
	f.t.Helper()
	if f.user.failed {
		f.t.Fatal(f.user.output.String())
	}
}

// wantFailure returns what the user's test has been told, and starts that afresh.
func (f *fixture) wantFailure(parts ...string) string {
	f.t.Helper()
	told := f.user.output.String()
	if !f.user.failed {
		f.t.Fatalf("the test has not failed, and was told %q", told)
	}
	kit.WantText(f.t, told, parts...)
	f.t.Log(told)
	f.user.failed = false
	f.user.output.Reset()
	return told
}

func (f *fixture) wantUnsettled(parts ...string) string {
	f.t.Helper()
	kcmtest.Settle(f.user, f.env)
	return f.wantFailure(parts...)
}

func (f *fixture) wantData(key, want string) {
	f.t.Helper()
	cm := f.it()
	kit.Must(f.t, f.Get(f.t.Context(), client.ObjectKeyFromObject(cm), cm))
	if cm.Data[key] != want {
		f.t.Errorf("the ConfigMap's %s is %q, want %q", key, cm.Data[key], want)
	}
}

func (f *fixture) wantRuns(want int32) {
	f.t.Helper()
	if got := f.runs.Load(); got != want {
		f.t.Errorf("there have been %d reconciles, want %d", got, want)
	}
}
