package nodes

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

// mounts knows which pods have each claim's volume mounted. The mirror of pods would not do, because two
// pods that start at once would both find a volume free. The zero value is empty.
type mounts struct {
	mu sync.Mutex
	// byClaim has an entry from a claim's first mount on.
	byClaim map[types.UID][]mount
}

type mount struct {
	pod        types.UID
	name, node string
}

// take mounts a pod's claims, or none of them if another node has one to itself.
func (m *mounts) take(pod *corev1.Pod, claims []*corev1.PersistentVolumeClaim) *kubelet.Warning {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, claim := range claims {
		var users []string
		for _, other := range m.byClaim[claim.UID] {
			if other.node != pod.Spec.NodeName && volumes.Exclusive(claim) {
				users = append(users, other.name)
			}
		}
		if len(users) > 0 {
			const format = "Multi-Attach error for volume %q Volume is already used by pod(s) %s"
			return &kubelet.Warning{Reason: "FailedAttachVolume", Message: fmt.Sprintf(format, claim.Spec.VolumeName, strings.Join(users, ", "))}
		}
	}
	if m.byClaim == nil {
		m.byClaim = map[types.UID][]mount{}
	}
	own := mount{pod: pod.UID, name: pod.Name, node: pod.Spec.NodeName}
	for _, claim := range claims {
		if !slices.Contains(m.byClaim[claim.UID], own) {
			m.byClaim[claim.UID] = append(m.byClaim[claim.UID], own)
		}
	}
	return nil
}

// release reports whether a pod had anything mounted.
func (m *mounts) release(pod types.UID) (had bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for claim, all := range m.byClaim {
		rest := slices.DeleteFunc(all, func(other mount) bool { return other.pod == pod })
		m.byClaim[claim] = rest
		had = had || len(rest) < len(all)
	}
	return had
}

func (m *mounts) forget(claim types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.byClaim, claim)
}

// offline reports whether a claim has been mounted, and so has a file system, but is not mounted now.
func (m *mounts) offline(claim *corev1.PersistentVolumeClaim) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	all, formatted := m.byClaim[claim.UID]
	return formatted && len(all) == 0
}

// mount gives a pod its claims, or returns why its node cannot have one of them.
func (s *simulator) mount(ctx context.Context, pod *corev1.Pod, node *corev1.Node, found kubelet.Found) (_ *kubelet.Warning, err error) {
	var claims []*corev1.PersistentVolumeClaim
	for _, reference := range kubelet.References(pod) {
		if claim := found[reference].Claim; claim != nil {
			claims = append(claims, claim)
		}
	}
	for _, claim := range claims {
		volume, seen := s.volumes.get("", claim.Spec.VolumeName)
		if !seen {
			volume, err = s.client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
		}
		// A test may have written by hand that its claim is bound, to no volume at all.
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if !volumes.Reaches(node, volume) {
			const format = "MountVolume.NodeAffinity check failed for volume %q : no matching NodeSelectorTerms"
			return &kubelet.Warning{Reason: "FailedMount", Message: fmt.Sprintf(format, volume.Name)}, nil
		}
	}
	if refusal := s.mounts.take(pod, claims); refusal != nil {
		return refusal, nil
	}
	if len(claims) > 0 && s.hasEnded(ctx, pod) {
		s.unmount(pod) // No later event would.
	}
	for _, claim := range claims {
		s.enqueue(claimKind, claim)
	}
	return nil, nil
}

// hasEnded reports whether the watch may already have shown that a pod has finished or gone.
func (s *simulator) hasEnded(ctx context.Context, pod *corev1.Pod) bool {
	if seen, exists := s.pods.get(pod.Namespace, pod.Name); exists && seen.UID == pod.UID {
		return kubelet.Finished(seen)
	}
	_, exists, err := s.client.Get(ctx, kube.PodKind(), pod.Namespace, pod.Name, pod.UID)
	return !exists && err == nil
}

// unmount frees a pod's claims for the pods that wait for them.
func (s *simulator) unmount(pod *corev1.Pod) {
	if len(pod.Spec.Volumes) > 0 && s.mounts.release(pod.UID) {
		s.enqueuePods(pod.Namespace, func(other *corev1.Pod) bool { return kubelet.Live(other) && !kubelet.HasSandbox(other.Status) })
	}
}
