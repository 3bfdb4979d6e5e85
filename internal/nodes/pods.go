package nodes

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// Tends reports whether a pod is bound to a simulated node, as far as the simulator has seen.
func (s *simulator) Tends(o kube.Object) bool {
	pod, exists := s.pods.get(o.Namespace, o.Name)
	if !exists || pod.UID != o.UID {
		return false
	}
	node, _ := s.nodes.get("", pod.Spec.NodeName)
	return kubelet.Simulated(node)
}

func (s *simulator) checkNamespace(ctx context.Context, namespace *metav1.PartialObjectMetadata) error {
	if _, err := kubelet.AnnotatedState(namespace.Annotations); err != nil {
		s.warnOfAnnotation(ctx, namespaceKind, namespace, kubelet.StateAnnotation, err)
	}
	return nil
}

func (s *simulator) tendPod(ctx context.Context, pod *corev1.Pod) error {
	if problem := kubelet.WishFor(pod, nil).Problem; problem != nil && kubelet.Live(pod) {
		s.warnOfAnnotation(ctx, podKind, pod, kubelet.StateAnnotation, problem)
	}
	if pod.Spec.NodeName == "" {
		return s.makeRoom(ctx, pod)
	}
	if deadline, has := kubelet.Deadline(pod); has && time.Now().Before(deadline) {
		s.queue.AddAfter(task{kind: podKind, namespace: pod.Namespace, name: pod.Name}, time.Until(deadline), false, nil)
	}
	_, err := s.syncPod(ctx, pod)
	return err
}

// A plan is what the kubelet is about to do for a pod.
type plan struct {
	kubelet.Outcome
	// confirm is set if the pod's deletion is to be completed.
	confirm bool
}

func (p plan) changes(pod *corev1.Pod) bool {
	return !maps.Equal(p.Annotations, pod.Annotations) || !equality.Semantic.DeepEqual(p.Status, pod.Status)
}

// syncPod does the kubelet's work for a pod once. Concurrent calls for the same pod are safe,
// because the write fails if the pod has changed meanwhile.
func (s *simulator) syncPod(ctx context.Context, pod *corev1.Pod) (blocked bool, err error) {
	node, _ := s.nodes.get("", pod.Spec.NodeName)
	if !kubelet.Simulated(node) {
		return false, nil
	}
	var annotations map[string]string
	if namespace, exists := s.namespaces.get("", pod.Namespace); exists {
		annotations = namespace.Annotations
	}
	p, err := s.planFor(ctx, pod, node, annotations)
	if err != nil {
		return false, err
	}
	if p.changes(pod) || p.confirm {
		// Read the namespace from the API server before writing. The mirror may still lack a pod
		// state that was set on it before the pod was created, and starting a pod cannot be undone.
		namespace, _, err := s.client.Get(ctx, kube.NamespaceKind(), "", pod.Namespace, "")
		if err == nil && namespace.Annotations[kubelet.StateAnnotation] != annotations[kubelet.StateAnnotation] {
			p, err = s.planFor(ctx, pod, node, namespace.Annotations)
		}
		if err != nil {
			return false, err
		}
	}
	return p.Blocked, s.carryOut(ctx, pod, p)
}

func (s *simulator) planFor(ctx context.Context, pod *corev1.Pod, node *corev1.Node, namespaceAnnotations map[string]string) (p plan, err error) {
	in := kubelet.Inputs{Wish: kubelet.WishFor(pod, namespaceAnnotations), Now: now()}
	if p.Outcome = kubelet.Unchanged(pod); in.State == kubelet.Manual {
		return p, nil
	}
	if ready, _ := kubelet.WantsReady(node); !ready {
		p.Status = kubelet.OnLostNode(pod, in.Now)
		return p, nil
	}
	if in.HostIPs, err = s.addresses.ofNode(node); err != nil {
		return p, err
	}
	if in.PodIPs, err = s.addresses.ofPod(pod); err != nil {
		return p, err
	}
	if kubelet.MayStart(pod, in.State) {
		// Ask the API server, because a cache may still lack an object that was created
		// just before the pod.
		found, err := s.client.Referenced(ctx, pod)
		if err != nil {
			return p, err
		}
		in.Missing = kubelet.FindMissing(pod, found)
	}
	return plan{Outcome: kubelet.Next(pod, in), confirm: ptr.Deref(pod.DeletionGracePeriodSeconds, 0) > 0}, nil
}

// carryOut makes a plan's writes. The Events come first, so that whoever sees the new
// status finds them too.
func (s *simulator) carryOut(ctx context.Context, pod *corev1.Pod, p plan) (err error) {
	for _, warning := range p.Warnings {
		s.warn(ctx, podKind, pod, warning.Reason, warning.Message)
	}
	for _, status := range []*corev1.PodStatus{p.Interim, &p.Status} {
		if status == nil || !p.changes(pod) {
			continue
		}
		next := pod.DeepCopy()
		next.Status, next.Annotations = *status, p.Annotations
		if pod, err = s.client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, next, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	if !p.confirm {
		return nil
	}
	return s.client.Delete(ctx, kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta}, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0)})
}
