package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// An app is a custom object, whose operator has ten informers. It gives each app a finalizer, a
// ConfigMap, a Service and a Deployment, and then notes the app's label "version" in an annotation.
func app(namespace, name, version string) client.Object {
	object := kit.Custom("Kind0", namespace, name)
	object.SetLabels(map[string]string{"version": version})
	return object
}

type apps struct{ client.Client }

func setUpApps(mgr ctrl.Manager) error {
	b := ctrl.NewControllerManagedBy(mgr).For(app("", "", ""))
	for _, kind := range []client.Object{
		&corev1.ConfigMap{}, &corev1.Secret{}, &corev1.Service{}, &corev1.ServiceAccount{}, &corev1.PersistentVolumeClaim{},
		&appsv1.Deployment{}, &appsv1.StatefulSet{}, &batchv1.Job{}, &networkingv1.Ingress{},
	} {
		b.Owns(kind)
	}
	return b.Complete(apps{mgr.GetClient()})
}

func (r apps) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	object := app("", "", "")
	if err := r.Get(ctx, request.NamespacedName, object); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	if object.GetDeletionTimestamp() != nil {
		controllerutil.RemoveFinalizer(object, kit.Finalizer)
		return ctrl.Result{}, client.IgnoreNotFound(r.Update(ctx, object))
	}
	if controllerutil.AddFinalizer(object, kit.Finalizer) {
		return ctrl.Result{}, r.Update(ctx, object)
	}
	service := kit.Service(request.Namespace, request.Name)
	service.Spec.ClusterIP = corev1.ClusterIPNone
	for _, child := range []client.Object{kit.ConfigMap(request.Namespace, request.Name), service, kit.Deployment(request.Namespace, request.Name, 1)} {
		_, err := controllerutil.CreateOrUpdate(ctx, r.Client, child, func() error {
			child.SetLabels(object.GetLabels())
			return controllerutil.SetControllerReference(object, child, r.Scheme())
		})
		if err != nil {
			return ctrl.Result{}, err
		}
	}
	if object.GetAnnotations()["version"] == object.GetLabels()["version"] {
		return ctrl.Result{}, nil
	}
	return ctrl.Result{}, r.Patch(ctx, object, client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"metadata":{"annotations":{"version":%q}}}`, object.GetLabels()["version"])))
}

// A round is a test within a benchmark, whose cleanups run when it ends.
type round struct {
	*testing.B
	name     string
	cleanups []func()
}

func (r *round) Name() string           { return r.name }
func (r *round) Cleanup(cleanup func()) { r.cleanups = append(r.cleanups, cleanup) }

func inRound(t kcmtest.T, b *testing.B, name string, run func(kcmtest.T)) {
	r := &round{B: b, name: t.Name() + "/" + name}
	run(r)
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
}

// runBareManager runs the operator as a suite without kcmtest does.
func runBareManager(b *testing.B, cfg *rest.Config) (stop func()) {
	mgr, err := ctrl.NewManager(cfg, ctrl.Options{Metrics: server.Options{BindAddress: "0"}, Controller: config.Controller{SkipNameValidation: ptr.To(true)}})
	kit.Must(b, errors.Join(err, setUpApps(mgr)))
	ctx, cancel := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- mgr.Start(ctx) }()
	<-mgr.Elected()
	return func() {
		cancel()
		kit.Must(b, <-ended)
	}
}

// settled starts an environment and the operator, whose cache holds some Secrets.
func settled(b *testing.B, crds, secrets int) *kcmenv.Environment {
	env := &kcmenv.Environment{CRDs: manyCRDs(crds)}
	c := kit.NewClient(b, kcmtest.Start(b, env))
	twentyAtATime(b, secrets, func(name string) error {
		return c.Create(b.Context(), &corev1.Secret{ObjectMeta: kit.Meta("default", name), Data: map[string][]byte{"key": make([]byte, 1000)}})
	})
	kcmtest.Manager(b, env, nil, ctrl.Options{}, setUpApps)
	c.Add(app("default", "app", "1"))
	kcmtest.Settle(b, env)
	return env
}

func settleAgain(b *testing.B, env *kcmenv.Environment) time.Duration {
	const times = 20
	return timed(func() {
		for range times {
			kcmtest.Settle(b, env)
		}
	}) / times
}

func BenchmarkSettleIdle(b *testing.B) {
	for _, n := range []int{1, 100} {
		b.Run(fmt.Sprintf("crds=%d", n), func(b *testing.B) {
			env := settled(b, n, 0)
			compare(b, func() time.Duration { return settleAgain(b, env) }, func() time.Duration { return startOnly(b, &envtest.Environment{}) })
		})
	}
}

func BenchmarkSettleCached(b *testing.B) {
	many, few := settled(b, 1, 2000), settled(b, 1, 200)
	compare(b, func() time.Duration { return settleAgain(b, many) }, func() time.Duration { return settleAgain(b, few) })
}

// BenchmarkBusyOperator times the operator's work on 300 apps, until the last has its annotation.
func BenchmarkBusyOperator(b *testing.B) {
	env := &kcmenv.Environment{CRDs: manyCRDs(1)}
	cfg := kcmtest.Start(b, env)
	c := kit.NewClient(b, cfg)
	work := func() time.Duration {
		const count = 300
		defer func() { kit.Must(b, env.Reset(kit.Within(b, 2*time.Minute))) }()
		events, err := dynamic.NewForConfigOrDie(cfg).Resource(schema.GroupVersionResource{Group: kit.Group, Version: "v1", Resource: "kind0s"}).Watch(b.Context(), metav1.ListOptions{})
		kit.Must(b, err)
		defer events.Stop()
		return timed(func() {
			twentyAtATime(b, count, func(name string) error { return c.Create(b.Context(), app("default", name, "1")) })
			for done := sets.New[string](); done.Len() < count; {
				if object := (<-events.ResultChan()).Object.(client.Object); object.GetAnnotations()["version"] != "" {
					done.Insert(object.GetName())
				}
			}
		})
	}
	compare(b, func() (took time.Duration) {
		inRound(b, b, "watched", func(t kcmtest.T) {
			kcmtest.Manager(t, env, nil, ctrl.Options{}, setUpApps)
			took = work()
		})
		return took
	}, func() time.Duration {
		defer runBareManager(b, cfg)()
		return work()
	})
}

// A specRunner is a way to wait for something to hold, and to see that it stays so.
type specRunner struct{ eventually, consistently func(holds func() bool) }

// runSpec creates an app and waits for it. It then edits it, deletes a child, deletes the app, or sees
// that nothing is written again.
func runSpec(b *testing.B, c kit.Client, namespace string, n int, r specRunner) {
	object, child := app(namespace, "app", "1"), kit.ConfigMap(namespace, "app")
	exists := func(object client.Object) bool {
		return c.Get(b.Context(), client.ObjectKeyFromObject(object), object) == nil
	}
	hasVersion := func(version string) func() bool {
		return func() bool {
			return exists(object) && object.GetAnnotations()["version"] == version && exists(child) && child.Labels["version"] == version
		}
	}
	kit.Must(b, c.Create(b.Context(), object))
	r.eventually(hasVersion("1"))
	switch before := child.DeepCopy(); n % 4 {
	case 0:
		c.Merge(object, `{"metadata":{"labels":{"version":"2"}}}`)
		r.eventually(hasVersion("2"))
	case 1:
		c.Remove(child)
		r.eventually(func() bool { return exists(child) && child.UID != before.UID })
	case 2:
		c.Remove(object)
		r.eventually(func() bool { return !exists(object) })
	default:
		c.Merge(object, `{"metadata":{"annotations":{"note":"changes nothing"}}}`)
		r.consistently(func() bool { return exists(child) && child.ResourceVersion == before.ResourceVersion })
	}
}

// BenchmarkSettleSuite includes the start and the stop of the cluster and of the operator.
func BenchmarkSettleSuite(b *testing.B) {
	const specs = 20
	withSettle := func(t kcmtest.T) {
		env := &kcmenv.Environment{CRDs: manyCRDs(1)}
		c := kit.NewClient(b, kcmtest.Start(t, env))
		kcmtest.Manager(t, env, nil, ctrl.Options{}, setUpApps)
		for n := range specs {
			inRound(t, b, fmt.Sprint(n), func(t kcmtest.T) {
				check := func(holds func() bool) {
					kcmtest.Settle(t, env)
					kit.Must(b, kit.Unless(holds(), "spec %d fails after Settle", n))
				}
				runSpec(b, c, kcmtest.Namespace(t, env), n, specRunner{eventually: check, consistently: check})
			})
		}
	}
	poll := func(limit time.Duration, until func() bool) error {
		return wait.PollUntilContextTimeout(b.Context(), 250*time.Millisecond, limit, true, func(context.Context) (bool, error) { return until(), nil })
	}
	polling := specRunner{
		eventually: func(holds func() bool) { kit.Must(b, poll(time.Minute, holds)) },
		consistently: func(holds func() bool) {
			kit.Must(b, kit.Unless(poll(2*time.Second, func() bool { return !holds() }) != nil, "it does not hold"))
		},
	}
	withPolls := func() {
		env := &envtest.Environment{CRDs: manyCRDs(1)}
		cfg := mustStart(b, env)
		c, stop := kit.NewClient(b, cfg), runBareManager(b, cfg)
		for n := range specs {
			runSpec(b, c, c.Add(kit.Namespace(fmt.Sprint("spec-", n))).GetName(), n, polling)
		}
		stop()
		kit.Must(b, env.Stop())
	}
	compare(b,
		func() time.Duration { return timed(func() { inRound(b, b, "suite", withSettle) }) },
		func() time.Duration { return timed(withPolls) })
}
