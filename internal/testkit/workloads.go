package testkit

import (
	"fmt"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

func appLabels(name string) map[string]string { return map[string]string{"app": name} }

func template(name string) corev1.PodTemplateSpec {
	return corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: appLabels(name)},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "app", Image: "app:1"}}},
	}
}

// Pod returns a pod for the scheduler, with the container "app". It and the workloads below label pods app=name.
func Pod(namespace, name string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: appLabels(name)}, Spec: template(name).Spec}
}

// Mount adds a volume to a pod's first container.
func Mount(spec *corev1.PodSpec, name string, source corev1.VolumeSource) {
	spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
	spec.Containers[0].VolumeMounts = append(spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
}

// Deployment returns a Deployment.
func Deployment(namespace, name string, replicas int32) *appsv1.Deployment {
	return &appsv1.Deployment{ObjectMeta: Meta(namespace, name), Spec: appsv1.DeploymentSpec{
		Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: appLabels(name)}, Template: template(name),
	}}
}

// StatefulSet returns a StatefulSet whose pods each mount a claim named data-POD.
func StatefulSet(namespace, name string, replicas int32) *appsv1.StatefulSet {
	set := &appsv1.StatefulSet{ObjectMeta: Meta(namespace, name), Spec: appsv1.StatefulSetSpec{
		Replicas: &replicas, Selector: &metav1.LabelSelector{MatchLabels: appLabels(name)}, Template: template(name),
		ServiceName: name, VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*Claim("", "data")},
	}}
	set.Spec.Template.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "data", MountPath: "/data"}}
	return set
}

// DaemonSet returns a DaemonSet.
func DaemonSet(namespace, name string) *appsv1.DaemonSet {
	return &appsv1.DaemonSet{ObjectMeta: Meta(namespace, name), Spec: appsv1.DaemonSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: appLabels(name)}, Template: template(name),
	}}
}

// Job returns a Job whose pods are never restarted.
func Job(namespace, name string) *batchv1.Job {
	job := &batchv1.Job{ObjectMeta: Meta(namespace, name), Spec: batchv1.JobSpec{Template: template(name)}}
	job.Spec.Template.Spec.RestartPolicy = corev1.RestartPolicyNever
	return job
}

// Service returns a Service for the pods of the same name.
func Service(namespace, name string) *corev1.Service {
	return &corev1.Service{ObjectMeta: Meta(namespace, name), Spec: corev1.ServiceSpec{Selector: appLabels(name), Ports: []corev1.ServicePort{{Port: 80}}}}
}

// PodsOf returns the pods of one of the workloads above.
func (c Client) PodsOf(workload client.Object) []corev1.Pod {
	c.t.Helper()
	var pods corev1.PodList
	Must(c.t, c.List(c.t.Context(), &pods, client.InNamespace(workload.GetNamespace()), client.MatchingLabelsSelector{Selector: labels.SelectorFromSet(appLabels(workload.GetName()))}))
	return pods.Items
}

// Merge applies a JSON merge patch.
func (c Client) Merge(object client.Object, patch string) {
	c.t.Helper()
	Must(c.t, c.Patch(c.t.Context(), object, client.RawPatch("application/merge-patch+json", []byte(patch))))
}

// AwaitWarning waits for a Warning Event about an object whose reason and message have all of parts.
func (c Client) AwaitWarning(object client.Object, parts ...string) {
	c.t.Helper()
	Eventually(c.t, func() error {
		var events corev1.EventList
		Must(c.t, c.List(c.t.Context(), &events, client.MatchingFields{"involvedObject.uid": string(object.GetUID()), "type": corev1.EventTypeWarning}))
		for _, event := range events.Items {
			if Lacks(event.Reason+": "+event.Message, parts...) == nil {
				return nil
			}
		}
		return fmt.Errorf("no Event of %s says %q: %v", describe(object), parts, events.Items)
	})
}
