package nodes

import (
	"context"
	"fmt"
	"slices"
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

// A boundClaim is a claim with its volume.
type boundClaim struct {
	*corev1.PersistentVolumeClaim
	volume *corev1.PersistentVolume
}

// take mounts a pod's claims, or none of them if another node or pod has one to itself.
func (m *mounts) take(pod *corev1.Pod, claims []boundClaim) *kubelet.Warning {
	m.mu.Lock()
	defer m.mu.Unlock()
	own := mount{pod: pod.UID, name: pod.Name, node: pod.Spec.NodeName}
	for _, claim := range claims {
		for _, other := range m.byClaim[claim.UID] {
			if refusal := own.clash(other, claim); refusal != nil {
				return refusal
			}
		}
	}
	if m.byClaim == nil {
		m.byClaim = map[types.UID][]mount{}
	}
	for _, claim := range claims {
		if !slices.Contains(m.byClaim[claim.UID], own) {
			m.byClaim[claim.UID] = append(m.byClaim[claim.UID], own)
		}
	}
	return nil
}

func (m mount) clash(other mount, claim boundClaim) *kubelet.Warning {
	switch name := claim.Spec.VolumeName; {
	case other.node != m.node && volumes.Exclusive(claim.volume):
		return &kubelet.Warning{Reason: "FailedAttachVolume", Message: fmt.Sprintf("Multi-Attach error for volume %q Volume is already used by pod(s) %s", name, other.name)}
	case other != m && slices.Contains(claim.Spec.AccessModes, corev1.ReadWriteOncePod):
		const format = "MountVolume.SetUp failed for volume %q : volume uses the ReadWriteOncePod access mode and is already in use by another pod"
		return &kubelet.Warning{Reason: "FailedMount", Message: fmt.Sprintf(format, name)}
	default:
		return nil
	}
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

// of returns a claim's mounts, and whether it has ever had one.
func (m *mounts) of(claim types.UID) (_ []mount, ever bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	all, ever := m.byClaim[claim]
	return slices.Clone(all), ever
}

// offline reports whether a claim has been mounted, and so has a file system, but no working kubelet has it mounted now.
func (s *simulator) offline(claim *corev1.PersistentVolumeClaim) bool {
	all, formatted := s.mounts.of(claim.UID)
	return formatted && !slices.ContainsFunc(all, func(m mount) bool {
		node, _ := s.nodes.get("", m.node)
		return kubelet.Idle(m.node, node) == nil
	})
}

// mount gives a pod its claims, or returns why its node cannot have one of them.
func (s *simulator) mount(ctx context.Context, pod *corev1.Pod, node *corev1.Node, found kubelet.Found) (*kubelet.Warning, error) {
	var claims []boundClaim
	for _, reference := range kubelet.References(pod) {
		claim := found[reference].Claim
		if claim == nil {
			continue
		}
		volume, err := s.volumeOf(ctx, claim)
		if err != nil {
			return nil, err
		}
		if !volumes.Reaches(node, volume) {
			const format = "MountVolume.NodeAffinity check failed for volume %q : no matching NodeSelectorTerms"
			return &kubelet.Warning{Reason: "FailedMount", Message: fmt.Sprintf(format, volume.Name)}, nil
		}
		claims = append(claims, boundClaim{claim, volume})
	}
	refusal := s.mounts.take(pod, claims)
	if len(claims) > 0 && s.hasEnded(ctx, pod) {
		s.unmount(pod) // No later event would.
	}
	return refusal, nil
}

// volumeOf returns an empty volume if there is none. A test may have written by hand that its claim is bound.
func (s *simulator) volumeOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (*corev1.PersistentVolume, error) {
	if volume, seen := s.volumes.get("", claim.Spec.VolumeName); seen {
		return volume, nil
	}
	volume, err := s.client.CoreV1().PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	return volume, client.IgnoreNotFound(err)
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
