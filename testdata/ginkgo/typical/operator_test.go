package typical_test

import (
	"context"
	"fmt"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

var crds = []*apiextensionsv1.CustomResourceDefinition{{
	ObjectMeta: metav1.ObjectMeta{Name: "databases.example.com"},
	Spec: apiextensionsv1.CustomResourceDefinitionSpec{
		Group: "example.com", Scope: apiextensionsv1.NamespaceScoped,
		Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: "Database", Plural: "databases"},
		Versions: []apiextensionsv1.CustomResourceDefinitionVersion{{
			Name: "v1", Served: true, Storage: true,
			Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: ptr.To(true)}},
		}},
	},
}}

// settings say what a Database wants. They are its annotations, which spares it a Go type.
type settings map[string]string

func database(s settings) *unstructured.Unstructured {
	db := &unstructured.Unstructured{}
	db.SetAPIVersion("example.com/v1")
	db.SetKind("Database")
	db.SetAnnotations(s)
	return db
}

func setUp(mgr ctrl.Manager) error {
	o := operator{Client: mgr.GetClient()}
	return ctrl.NewControllerManagedBy(mgr).For(database(nil)).
		Owns(&batchv1.Job{}).Owns(&corev1.ConfigMap{}).
		Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			db := database(nil)
			if err := mgr.GetAPIReader().Get(ctx, request.NamespacedName, db); err != nil || db.GetDeletionTimestamp() != nil {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			err := o.reconcile(ctx, db)
			if err != nil && strings.Contains(err.Error(), "unknown parameters") {
				mgr.GetEventRecorderFor("operator").Event(db, corev1.EventTypeWarning, "InvalidConfig", err.Error())
				return ctrl.Result{}, nil
			}
			return ctrl.Result{}, err
		}))
}

type operator struct{ client.Client }

func (o operator) reconcile(ctx context.Context, db *unstructured.Unstructured) error {
	s := settings(db.GetAnnotations())
	if s["parameters"] != "" {
		return fmt.Errorf("unknown parameters: %s", strings.Repeat(s["parameters"], 40000))
	}
	meta := func(name string) metav1.ObjectMeta {
		return metav1.ObjectMeta{Namespace: db.GetNamespace(), Name: name}
	}
	config := &corev1.ConfigMap{ObjectMeta: meta("pg-config")}
	if err := o.ensure(ctx, db, config); err != nil {
		return err
	}
	if err := o.ensure(ctx, config, &corev1.ServiceAccount{ObjectMeta: meta("pg-account")}); err != nil {
		return err
	}
	switch {
	case s["archive"] != "":
		return o.ensure(ctx, db, &corev1.PersistentVolumeClaim{ObjectMeta: meta("pg-archive"), Spec: claim(s["archive"])})
	case s["backup"] != "":
		return o.backUp(ctx, db, &batchv1.Job{ObjectMeta: meta("pg-backup"), Spec: batchv1.JobSpec{Template: template(s, corev1.RestartPolicyNever)}})
	case s["password"] != "":
		pods := template(s, corev1.RestartPolicyAlways)
		pods.Spec.Containers[0].EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: s["password"]}}}}
		return o.ensure(ctx, db, &appsv1.StatefulSet{ObjectMeta: meta("pg"), Spec: appsv1.StatefulSetSpec{
			Selector: &metav1.LabelSelector{MatchLabels: pods.Labels}, Template: pods,
			VolumeClaimTemplates: []corev1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Name: "data"}, Spec: claim("default")}},
		}})
	default:
		return nil
	}
}

// backUp replaces the Job of an earlier backup, once that has gone along with its pods.
func (o operator) backUp(ctx context.Context, db client.Object, job *batchv1.Job) error {
	job.Labels = map[string]string{"backup": db.GetAnnotations()["backup"]}
	old := &batchv1.Job{}
	if o.Get(ctx, client.ObjectKeyFromObject(job), old) != nil {
		return o.ensure(ctx, db, job)
	}
	if old.Labels["backup"] == job.Labels["backup"] || old.DeletionTimestamp != nil {
		return nil
	}
	return client.IgnoreNotFound(o.Delete(ctx, old, client.PropagationPolicy(metav1.DeletePropagationForeground), client.Preconditions{UID: &old.UID}))
}

// ensure creates a child, or reads it if it exists.
func (o operator) ensure(ctx context.Context, owner, child client.Object) error {
	if o.Get(ctx, client.ObjectKeyFromObject(child), child) == nil {
		return nil
	}
	if err := controllerutil.SetControllerReference(owner, child, o.Scheme()); err != nil {
		return err
	}
	return o.Create(ctx, child)
}

func template(s settings, restart corev1.RestartPolicy) corev1.PodTemplateSpec {
	pods := corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{"app": "pg"}},
		Spec:       corev1.PodSpec{RestartPolicy: restart, Containers: []corev1.Container{{Name: "pg", Image: "postgres"}}},
	}
	if s["node"] != "" {
		pods.Spec.NodeSelector = map[string]string{corev1.LabelHostname: s["node"]}
	}
	return pods
}

func claim(class string) corev1.PersistentVolumeClaimSpec {
	spec := corev1.PersistentVolumeClaimSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
	}
	if class != "default" {
		spec.StorageClassName = &class
	}
	return spec
}
