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
	// Ask the API server, because a rejection cannot be undone.
	node, err := s.client.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	admitted, err := s.admittedBefore(ctx, pod, node)
	if err != nil {
		return err
	}
	if unchecked {
		in.Rejection = kubelet.Misfit(pod, node, admitted)
		return nil
	}
	in.ResizeRefusal = kubelet.RefuseResize(pod, node, admitted)
	if in.ResizeRefusal != nil {
		s.lookAgain(podKind, pod)
	}
	return nil
}

// admittedBefore returns the other pods that a node has, or that it is about to take because they came first.
func (s *simulator) admittedBefore(ctx context.Context, pod *corev1.Pod, node *corev1.Node) (admitted []*corev1.Pod, _ error) {
	list, err := s.client.CoreV1().Pods("").List(ctx, onNode(node.Name))
	if err != nil {
		return nil, err
	}
	var earlier []*corev1.Pod
	for _, other := range list.Items {
		switch {
		case other.UID == pod.UID || kubelet.Finished(&other):
		case !kubelet.New(&other) || kubelet.Scheduled(&other):
			admitted = append(admitted, &other)
		case byVersion(&other, pod) < 0:
			earlier = append(earlier, &other)
		}
	}
	slices.SortFunc(earlier, byVersion)
	for _, other := range earlier {
		if kubelet.Unsupported(other, node, s.minor) == nil && kubelet.Misfit(other, node, admitted) == nil {
			admitted = append(admitted, other)
		}
	}
	return admitted, nil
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
