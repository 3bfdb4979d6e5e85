package interrupted_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// A subject is an operator of Widgets, with a scenario for it.
type subject struct {
	reconcile func(*pass) error
	// scenario may be nil, to create one Widget.
	scenario func(*play)
	nodes    bool
	// deaf is set if the operator hears only of changes to a Widget's spec.
	deaf    bool
	options ctrl.Options
	setup   func(ctrl.Manager) error
}

// A fixture is a user's test of a subject.
type fixture struct {
	subject
	t       *testing.T
	user    *usersTest
	env     *kcmenv.Environment
	manager ctrl.Manager
	// c fails the real test.
	c kit.Client
	// cloud is what the operator keeps outside the cluster.
	cloud sync.Map
	// namespaces holds those that the scenario has been given.
	namespaces []string
}

func newFixture(t *testing.T, s subject) *fixture { return fixtureOn(t, use(t, s.nodes), s) }

func fixtureOn(t *testing.T, env *kcmenv.Environment, s subject) *fixture {
	f := &fixture{subject: s, t: t, user: &usersTest{T: t}, env: env, c: kit.NewClient(t, env.Config)}
	// The cache would otherwise not serve Widgets.
	f.options.Client.Cache = &client.CacheOptions{Unstructured: true}
	f.manager = kcmtest.Manager(t, env, nil, f.options, f.setUp)
	return f
}

func (f *fixture) setUp(mgr ctrl.Manager) error {
	if f.setup != nil {
		if err := f.setup(mgr); err != nil {
			return err
		}
	}
	b := ctrl.NewControllerManagedBy(mgr)
	if f.deaf {
		b.For(widget(""), builder.WithPredicates(predicate.GenerationChangedPredicate{}))
	} else {
		b.For(widget("")).Owns(&corev1.ConfigMap{}).Owns(&corev1.Secret{}).Owns(&corev1.Pod{}).
			Owns(&appsv1.StatefulSet{}).Owns(&appsv1.Deployment{}).Owns(&batchv1.Job{})
	}
	memory := map[string]bool{}
	return b.Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		p := &pass{Client: mgr.GetClient(), live: mgr.GetAPIReader(), ctx: ctx, widget: widget(""), ns: request.Namespace, memory: memory, cloud: &f.cloud}
		if err := p.Get(ctx, request.NamespacedName, p.widget); err != nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		err := f.reconcile(p)
		return ctrl.Result{RequeueAfter: p.after}, err
	}))
}

func widget(namespace string) *unstructured.Unstructured {
	return kit.Custom("Widget", namespace, "db")
}

// interrupt returns whether the user's test has failed, and what it has been told.
func (f *fixture) interrupt(ignore ...string) (failed bool, told string) {
	f.t.Helper()
	kcmtest.Interrupt(f.user, f.env, func(namespace string) {
		f.namespaces = append(f.namespaces, namespace)
		p := &play{Client: kit.NewClient(f.user, f.env.Config), t: f.user, env: f.env, ns: namespace, cloud: &f.cloud, n: len(f.namespaces)}
		if f.scenario == nil {
			p.create("")
		} else {
			f.scenario(p)
		}
	}, ignore...)
	for _, namespace := range f.namespaces {
		f.c.WantGone(kit.Namespace(namespace), widget(namespace))
	}
	failed, told = f.user.take()
	f.t.Log(told)
	return failed, told
}

func (f *fixture) wantPass(ignore ...string) string {
	f.t.Helper()
	failed, told := f.interrupt(ignore...)
	if failed {
		f.t.Fatal("Interrupt has failed the test")
	}
	kit.WantText(f.t, told, "cases end as an undisturbed run does")
	return told
}

func (f *fixture) wantFailure(parts ...string) string {
	f.t.Helper()
	failed, told := f.interrupt()
	if !failed {
		f.t.Fatal("Interrupt has passed")
	}
	kit.WantText(f.t, told, parts...)
	return told
}

func wantNone(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("the output has %q", part)
		}
	}
}

// A play is one run of a scenario, whose client fails the user's test. Each of its steps settles.
type play struct {
	kit.Client
	t     *usersTest
	env   *kcmenv.Environment
	ns    string
	cloud *sync.Map
	// n counts the runs, from 1.
	n int
}

func (p *play) settle() { kcmtest.Settle(p.t, p.env) }

func (p *play) create(size string) {
	w := widget(p.ns)
	w.Object["spec"] = map[string]any{"size": size}
	p.Add(w)
	p.settle()
}

func (p *play) resize(size string) {
	p.Merge(widget(p.ns), fmt.Sprintf(`{"spec":{"size":%q}}`, size))
	p.settle()
}

func (p *play) delete() {
	p.Remove(widget(p.ns))
	p.settle()
}

func resizing(from, to string) func(*play) {
	return func(p *play) {
		p.create(from)
		p.resize(to)
	}
}

func deleting(p *play) {
	p.create("")
	p.delete()
}

// A pass is one reconcile of a Widget that exists.
type pass struct {
	client.Client
	live   client.Reader
	ctx    context.Context //nolint:containedctx // It keeps the reconcilers short.
	widget *unstructured.Unstructured
	ns     string
	memory map[string]bool
	cloud  *sync.Map
	// after is the RequeueAfter to return.
	after time.Duration
}

func (p *pass) size() string {
	size, _, _ := unstructured.NestedString(p.widget.Object, "spec", "size")
	return size
}

func (p *pass) status(key string) string {
	value, _, _ := unstructured.NestedString(p.widget.Object, "status", key)
	return value
}

// setStatus always sends its update, as most operators do.
func (p *pass) setStatus(key, value string) error {
	if err := unstructured.SetNestedField(p.widget.Object, value, "status", key); err != nil {
		return err
	}
	return p.Status().Update(p.ctx, p.widget)
}

func (p *pass) configMap(name string) *corev1.ConfigMap { return kit.ConfigMap(p.ns, name) }

func (p *pass) secret(name string) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: kit.Meta(p.ns, name)}
}

// has fills in an object from the cache, and reports whether it is there.
func (p *pass) has(object client.Object) bool {
	return !apierrors.IsNotFound(p.Get(p.ctx, client.ObjectKeyFromObject(object), object))
}

// add creates a child.
func (p *pass) add(child client.Object) error {
	if err := ctrl.SetControllerReference(p.widget, child, p.Scheme()); err != nil {
		return err
	}
	return p.Create(p.ctx, child)
}

// ensure creates each child that is missing.
func (p *pass) ensure(children ...client.Object) error {
	for _, child := range children {
		if p.has(child) {
			continue
		}
		if err := p.add(child); err != nil {
			return err
		}
	}
	return nil
}

// removeExactly deletes the object that has been read, and never its successor.
func (p *pass) removeExactly(object client.Object, options ...client.DeleteOption) error {
	uid := object.GetUID()
	return client.IgnoreNotFound(p.Delete(p.ctx, object, append(options, client.Preconditions{UID: &uid})...))
}

// inTurn takes steps until one fails.
func inTurn(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}
