package kcmtest_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A widgetSpec says how the Widget operator takes its time, and what it makes.
type widgetSpec struct {
	// Each generation first fails so many times, and then takes so many steps on a timer.
	Failures int `json:"failures"`
	Steps    int `json:"steps"`
	StepMs   int `json:"stepMs"`
	SleepMs  int `json:"sleepMs"`
	// Pages is the number of ConfigMaps, and Workload is "", "web", "db" or "job".
	Pages    int    `json:"pages"`
	Workload string `json:"workload"`
	Replicas int32  `json:"replicas"`
	Port     int32  `json:"port"`
	// Seconds is the Deployment's minReadySeconds.
	Seconds int32 `json:"seconds"`
}

func widget(namespace, name string) *unstructured.Unstructured {
	return kit.Custom("Widget", namespace, name)
}

// widgets is an operator that uses every way of being busy.
type widgets struct {
	client.Client
	events record.EventRecorder

	mu    sync.Mutex
	tries map[string]int
}

func setUpWidgets(mgr ctrl.Manager) error {
	w := &widgets{Client: mgr.GetClient(), events: mgr.GetEventRecorderFor("widgets"), tries: map[string]int{}}
	return ctrl.NewControllerManagedBy(mgr).For(widget("", "")).WithOptions(controller.Options{MaxConcurrentReconciles: 2}).
		Owns(&corev1.ConfigMap{}).Owns(&corev1.Service{}).Owns(&appsv1.Deployment{}).Owns(&appsv1.StatefulSet{}).Owns(&batchv1.Job{}).
		Complete(w)
}

func (w *widgets) try(object client.Object) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	key := fmt.Sprint(object.GetUID(), object.GetGeneration())
	w.tries[key]++
	return w.tries[key]
}

func (w *widgets) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	object := widget("", "")
	if err := w.Get(ctx, request.NamespacedName, object); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	var spec widgetSpec
	content, _, _ := unstructured.NestedMap(object.Object, "spec")
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(content, &spec); err != nil {
		return reconcile.Result{}, err
	}
	time.Sleep(time.Duration(spec.SleepMs) * time.Millisecond)
	switch try := w.try(object); {
	case try <= spec.Failures:
		return reconcile.Result{}, errors.New("not yet")
	case try <= spec.Failures+spec.Steps:
		return reconcile.Result{RequeueAfter: time.Duration(spec.StepMs) * time.Millisecond}, nil
	case object.GetDeletionTimestamp() != nil:
		controllerutil.RemoveFinalizer(object, kit.Finalizer)
		return reconcile.Result{}, client.IgnoreNotFound(w.Update(ctx, object))
	case controllerutil.AddFinalizer(object, kit.Finalizer):
		return reconcile.Result{}, w.Update(ctx, object)
	}
	ready, err := w.run(ctx, object, spec)
	for i := range spec.Pages {
		page := kit.ConfigMap(request.Namespace, fmt.Sprint(request.Name, "-", i))
		err = errors.Join(err, w.keep(ctx, object, page, func() { page.Data = map[string]string{"port": fmt.Sprint(spec.Port)} }))
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	status := fmt.Appendf(nil, `{"status":{"ready":%d}}`, ready)
	return reconcile.Result{}, client.IgnoreNotFound(w.Status().Patch(ctx, object, client.RawPatch(types.MergePatchType, status)))
}

func (w *widgets) keep(ctx context.Context, owner, child client.Object, fill func()) error {
	done, err := controllerutil.CreateOrUpdate(ctx, w.Client, child, func() error {
		fill()
		// The child of an earlier Widget of the same name may still be there.
		child.SetOwnerReferences(nil)
		return controllerutil.SetControllerReference(owner, child, w.Scheme())
	})
	if done == controllerutil.OperationResultCreated {
		w.events.Event(owner, corev1.EventTypeNormal, "Created", child.GetName())
	}
	return err
}

func (w *widgets) run(ctx context.Context, owner client.Object, spec widgetSpec) (ready int32, err error) {
	namespace, name := owner.GetNamespace(), owner.GetName()+"-"+spec.Workload
	switch spec.Workload {
	case "web":
		web, service := kit.Deployment(namespace, name, 0), kit.Service(namespace, name)
		err = w.keep(ctx, owner, web, func() {
			web.Spec.Replicas, web.Spec.MinReadySeconds = &spec.Replicas, spec.Seconds
			web.Spec.Template.Spec.Containers[0].Image = fmt.Sprint("web:", spec.Port)
		})
		err = errors.Join(err, w.keep(ctx, owner, service, func() { service.Spec.Ports[0].TargetPort.IntVal = spec.Port }))
		return web.Status.AvailableReplicas, err
	case "db":
		db := kit.StatefulSet(namespace, name, 0)
		err = w.keep(ctx, owner, db, func() { db.Spec.Replicas = &spec.Replicas })
		return db.Status.ReadyReplicas, err
	case "job":
		job := kit.Job(namespace, name)
		err = w.keep(ctx, owner, job, func() {})
		return job.Status.Succeeded + ptr.Deref(job.Status.Ready, 0), err
	default:
		return 0, nil
	}
}
