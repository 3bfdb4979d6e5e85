package nodes

import (
	"cmp"
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// rejectionPace is how old a workload's pod must be before it is rejected. A ReplicaSet replaces
// such a pod at once, for ever, and here no rate limit would keep it from filling etcd.
const rejectionPace = time.Second

// findRefusals checks that a node takes a new pod, and the new size of one that it has.
func (s *simulator) findRefusals(ctx context.Context, pod *corev1.Pod, node *corev1.Node, in *kubelet.Inputs) error {
	if kubelet.New(pod) {
		in.Rejection = kubelet.Unsupported(pod, node, s.minor)
	}
	unchecked := in.Rejection == nil && kubelet.New(pod) && !kubelet.Scheduled(pod)
	if !unchecked && !kubelet.Resizing(pod) {
		return nil
	}
	node, err := s.client.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if unchecked {
		in.Rejection, err = s.refusal(ctx, pod, node, kubelet.Misfit)
		return err
	}
	in.ResizeRefusal, err = s.refusal(ctx, pod, node, kubelet.RefuseResize)
	if in.ResizeRefusal != nil {
		s.lookAgain(podKind, pod)
	}
	return err
}

// A check returns why a node that has admitted some pods refuses another, or nil.
type check func(pod *corev1.Pod, node *corev1.Node, admitted []*corev1.Pod) *kubelet.Warning

// refusal believes the mirror only if that shows room. A rejection cannot be undone, so the API server must agree to it.
func (s *simulator) refusal(ctx context.Context, pod *corev1.Pod, node *corev1.Node, refuse check) (*kubelet.Warning, error) {
	if refuse(pod, node, s.admittedBefore(pod, node, s.pods.list(metav1.NamespaceAll))) == nil {
		return nil, nil
	}
	list, err := s.client.CoreV1().Pods("").List(ctx, onNode(node.Name))
	if err != nil {
		return nil, err
	}
	return refuse(pod, node, s.admittedBefore(pod, node, pointers(list.Items))), nil
}

// admittedBefore returns those of others that a node has, or is about to take because they came before pod.
func (s *simulator) admittedBefore(pod *corev1.Pod, node *corev1.Node, others []*corev1.Pod) (admitted []*corev1.Pod) {
	var earlier []*corev1.Pod
	for _, other := range others {
		switch {
		case other.UID == pod.UID || other.Spec.NodeName != node.Name || kubelet.Finished(other):
		case !kubelet.New(other) || kubelet.Scheduled(other):
			admitted = append(admitted, other)
		case byVersion(other, pod) < 0:
			earlier = append(earlier, other)
		}
	}
	slices.SortFunc(earlier, byVersion)
	for _, other := range earlier {
		if kubelet.Unsupported(other, node, s.minor) == nil && kubelet.Misfit(other, node, admitted) == nil {
			admitted = append(admitted, other)
		}
	}
	return admitted
}

func byVersion(a, b *corev1.Pod) int {
	return cmp.Compare(kube.VersionOf(a.ResourceVersion), kube.VersionOf(b.ResourceVersion))
}

func onNode(name string) metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: "spec.nodeName=" + name}
}

// putOffRejection reports whether a pod is too young to be rejected, and if so comes back to it.
func (s *simulator) putOffRejection(pod *corev1.Pod) bool {
	left := time.Until(pod.CreationTimestamp.Add(rejectionPace))
	if left <= 0 || metav1.GetControllerOf(pod) == nil {
		return false
	}
	s.queue.AddAfter(taskFor(podKind, pod), left, false, nil)
	return true
}
