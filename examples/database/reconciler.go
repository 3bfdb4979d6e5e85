package database

import (
	"context"
	"errors"
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
)

// Reconciler runs each Database, and reports on it.
type Reconciler struct{ client.Client }

// Setup adds the reconciler to a manager.
func Setup(manager ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(manager).For(&Database{}).
		Owns(&appsv1.StatefulSet{}).Owns(&corev1.Service{}).Owns(&batchv1.Job{}).
		Complete(Reconciler{manager.GetClient()})
}

// Reconcile implements reconcile.Reconciler.
func (r Reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var db Database
	if err := r.Get(ctx, request.NamespacedName, &db); err != nil || !db.DeletionTimestamp.IsZero() {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	set, err := r.runReplicas(ctx, &db)
	if err := errors.Join(err, r.expose(ctx, &db)); err != nil {
		return ctrl.Result{}, err
	}
	ready := readiness(&db, set)
	meta.SetStatusCondition(&db.Status.Conditions, ready)
	if ready.Status == metav1.ConditionTrue && db.Spec.Backup != db.Status.LastBackup && db.Spec.Backup != "" {
		err = r.backUp(ctx, &db)
	}
	return ctrl.Result{}, errors.Join(err, r.Status().Update(ctx, &db))
}

func labelsOf(db *Database) map[string]string { return map[string]string{"database": db.Name} }

// keep creates or updates an object that the Database owns.
func (r Reconciler) keep(ctx context.Context, db *Database, object client.Object, fill func()) error {
	_, err := controllerutil.CreateOrUpdate(ctx, r.Client, object, func() error {
		fill()
		return controllerutil.SetControllerReference(db, object, r.Scheme())
	})
	return err
}

func (r Reconciler) runReplicas(ctx context.Context, db *Database) (*appsv1.StatefulSet, error) {
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Namespace: db.Namespace, Name: db.Name}}
	return set, r.keep(ctx, db, set, func() {
		if set.CreationTimestamp.IsZero() {
			set.Spec = newSetSpec(db)
		}
		whenDeleted := appsv1.DeletePersistentVolumeClaimRetentionPolicyType
		if db.Spec.KeepData {
			whenDeleted = appsv1.RetainPersistentVolumeClaimRetentionPolicyType
		}
		set.Spec.PersistentVolumeClaimRetentionPolicy.WhenDeleted = whenDeleted
		set.Spec.Replicas, set.Spec.Template.Spec.Containers[0].Image = &db.Spec.Replicas, db.Spec.Image
	})
}

func newSetSpec(db *Database) appsv1.StatefulSetSpec {
	return appsv1.StatefulSetSpec{
		ServiceName: db.Name,
		Selector:    &metav1.LabelSelector{MatchLabels: labelsOf(db)},
		Template: corev1.PodTemplateSpec{
			ObjectMeta: metav1.ObjectMeta{Labels: labelsOf(db)},
			Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "db", VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}}}},
		},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{{
			ObjectMeta: metav1.ObjectMeta{Name: "data"},
			Spec: corev1.PersistentVolumeClaimSpec{
				AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
				Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("10Gi")}},
			},
		}},
		PersistentVolumeClaimRetentionPolicy: &appsv1.StatefulSetPersistentVolumeClaimRetentionPolicy{},
	}
}

func (r Reconciler) expose(ctx context.Context, db *Database) error {
	service := &corev1.Service{ObjectMeta: metav1.ObjectMeta{Namespace: db.Namespace, Name: db.Name}}
	return r.keep(ctx, db, service, func() {
		if service.CreationTimestamp.IsZero() {
			service.Spec = corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone, Selector: labelsOf(db), Ports: []corev1.ServicePort{{Port: 5432}}}
		}
	})
}

func readiness(db *Database, set *appsv1.StatefulSet) metav1.Condition {
	condition := metav1.Condition{
		Type: "Ready", Status: metav1.ConditionFalse, ObservedGeneration: db.Generation,
		Message: fmt.Sprintf("%d of %d replicas are ready", set.Status.ReadyReplicas, db.Spec.Replicas),
	}
	switch {
	case set.Status.ObservedGeneration < set.Generation || set.Status.UpdatedReplicas < db.Spec.Replicas:
		condition.Reason = "RollingOut"
	case set.Status.ReadyReplicas < db.Spec.Replicas:
		condition.Reason = "Degraded"
	default:
		condition.Status, condition.Reason = metav1.ConditionTrue, "Running"
	}
	return condition
}

func (r Reconciler) backUp(ctx context.Context, db *Database) error {
	job := &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Namespace: db.Namespace, Name: db.Name + "-" + db.Spec.Backup}}
	err := r.keep(ctx, db, job, func() {
		if job.CreationTimestamp.IsZero() {
			job.Spec.Template.Spec = corev1.PodSpec{RestartPolicy: corev1.RestartPolicyNever, Containers: []corev1.Container{{Name: "dump", Image: db.Spec.Image}}}
		}
	})
	if job.Status.CompletionTime != nil {
		db.Status.LastBackup = db.Spec.Backup
	}
	return err
}
