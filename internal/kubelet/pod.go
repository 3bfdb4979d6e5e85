package kubelet

import (
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// Finished reports whether a pod is in a phase that it never leaves.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Live reports whether a pod has not finished, and is not being deleted.
func Live(pod *corev1.Pod) bool { return !Finished(pod) && pod.DeletionTimestamp == nil }

// Serving reports whether a pod is live and Ready.
func Serving(pod *corev1.Pod) bool {
	return Live(pod) && Condition(pod.Status, corev1.PodReady).Status == corev1.ConditionTrue
}

// New reports whether a live pod is yet to be admitted by a kubelet.
func New(pod *corev1.Pod) bool { return Live(pod) && pod.Status.StartTime == nil }

// HasSandbox reports whether a pod has got as far as having its volumes mounted and its network set up.
func HasSandbox(status corev1.PodStatus) bool { return status.PodIP != "" }

// Deadline returns when a started pod's activeDeadlineSeconds run out, and whether it
// has such a deadline.
func Deadline(pod *corev1.Pod) (time.Time, bool) {
	if pod.Spec.ActiveDeadlineSeconds == nil || pod.Status.StartTime == nil {
		return time.Time{}, false
	}
	return pod.Status.StartTime.Add(time.Duration(*pod.Spec.ActiveDeadlineSeconds) * time.Second), true
}

// podID names a pod as a kubelet's messages do.
func podID(pod *corev1.Pod) string { return fmt.Sprintf("%s_%s(%s)", pod.Name, pod.Namespace, pod.UID) }
