package nodes

import (
	"context"
	"maps"
	"slices"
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

func (s *simulator) tendPod(ctx context.Context, pod *corev1.Pod) error {
	if kubelet.Live(pod) {
		s.warnOfUnreadable(ctx, podKind, pod)
		if problem := s.states.of(pod).pods.Unreachable(pod); problem != nil {
			s.warnOfAnnotation(ctx, podKind, pod, kubelet.StateAnnotation, problem)
		}
	}
	if deadline, has := kubelet.Deadline(pod); has && time.Now().Before(deadline) {
		s.queue.AddAfter(taskFor(podKind, pod), time.Until(deadline), false, nil)
	}
	synced, err := s.syncPod(ctx, pod)
	if err != nil {
		return err
	}
	return s.evictWhenDue(ctx, synced)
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

// syncPod does the kubelet's work for a pod once, and returns the pod as that leaves it. Concurrent
// calls for the same pod are safe, because the write fails if the pod has changed meanwhile.
func (s *simulator) syncPod(ctx context.Context, pod *corev1.Pod) (*corev1.Pod, error) {
	node, _ := s.nodes.get("", pod.Spec.NodeName)
	if !kubelet.Simulated(node) || s.awaited.holds(pod) {
		return pod, nil
	}
	wish := s.mirroredWish(pod)
	p, err := s.planFor(ctx, pod, node, wish)
	if err != nil {
		return nil, err
	}
	if p.changes(pod) || p.confirm {
		// Read the namespace from the API server before writing. The mirror may still lack a pod
		// state that was set on it before the pod was created, and starting a pod cannot be undone.
		current, _, err := s.client.Get(ctx, kube.NamespaceKind(), "", pod.Namespace, "")
		if latest := s.wishFor(pod, &current); err == nil && !slices.Equal(latest.OfNamespace, wish.OfNamespace) {
			p, err = s.planFor(ctx, pod, node, latest)
		}
		if err != nil {
			return nil, err
		}
	}
	return s.carryOut(ctx, pod, p)
}

func (s *simulator) planFor(ctx context.Context, pod *corev1.Pod, node *corev1.Node, wish kubelet.Wish) (plan, error) {
	if wish.Manual(pod) || !setUp(node) {
		return plan{Outcome: kubelet.Unchanged(pod)}, nil
	}
	if state, _ := kubelet.StateOf(node); state != kubelet.NodeReady {
		return plan{Outcome: kubelet.OnLostNode(pod, now())}, nil
	}
	in := kubelet.Inputs{Wish: wish, Now: now()}
	for _, find := range []func(context.Context, *corev1.Pod, *corev1.Node, *kubelet.Inputs) error{s.findRefusals, s.findAddresses, s.findMissing} {
		if err := find(ctx, pod, node, &in); err != nil {
			return plan{}, err
		}
	}
	if in.Rejection != nil && s.putOffRejection(pod) {
		return plan{Outcome: kubelet.Unchanged(pod)}, nil
	}
	return plan{Outcome: kubelet.Next(pod, in), confirm: ptr.Deref(pod.DeletionGracePeriodSeconds, 0) > 0}, nil
}

func (s *simulator) findAddresses(_ context.Context, pod *corev1.Pod, node *corev1.Node, in *kubelet.Inputs) (err error) {
	in.HostIPs, err = s.addresses.ofNode(node)
	if err != nil {
		return err
	}
	in.PodIPs, err = s.addresses.ofPod(pod)
	return err
}

func (s *simulator) findMissing(ctx context.Context, pod *corev1.Pod, node *corev1.Node, in *kubelet.Inputs) error {
	if in.Rejection != nil || !kubelet.MayStart(pod, in.Wish) {
		return nil
	}
	// Ask the API server, because a cache may still lack an object that was created just before the pod.
	found, err := s.client.Referenced(ctx, pod)
	if err != nil {
		return err
	}
	in.Missing = kubelet.FindMissing(pod, found)
	if kubelet.HasSandbox(pod.Status) {
		return nil
	}
	refusal, err := s.mount(ctx, pod, node, found)
	if refusal != nil {
		in.Missing.Sandbox = append(in.Missing.Sandbox, *refusal)
	}
	return err
}

// carryOut makes a plan's writes. The Events come first, so that whoever sees the new
// status finds them too.
func (s *simulator) carryOut(ctx context.Context, pod *corev1.Pod, p plan) (_ *corev1.Pod, err error) {
	for _, warning := range p.Warnings {
		s.warn(ctx, podKind, pod, warning.Reason, warning.Message)
	}
	for _, status := range []*corev1.PodStatus{p.Interim, &p.Status} {
		if status == nil || !p.changes(pod) {
			continue
		}
		next := pod.DeepCopy()
		next.Status, next.Annotations = *status, p.Annotations
		pod, err = s.client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, next, metav1.UpdateOptions{})
		if err != nil {
			return nil, err
		}
	}
	if !p.confirm {
		return pod, nil
	}
	return pod, s.client.Delete(ctx, podObject(pod), metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0)})
}

func podObject(pod *corev1.Pod) kube.Object {
	return kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta}
}
