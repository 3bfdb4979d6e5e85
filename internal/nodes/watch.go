package nodes

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// A mirror is a cache, filled by a watch, of the objects of one kind. Readers must not change the
// objects that they get.
type mirror[T metav1.Object] struct {
	mu          sync.RWMutex
	byNamespace map[string]map[string]T
}

func (m *mirror[T]) get(namespace, name string) (T, bool) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	object, exists := m.byNamespace[namespace][name]
	return object, exists
}

// list returns the objects in one namespace, or in all.
func (m *mirror[T]) list(namespace string) (objects []T) {
	m.mu.RLock()
	defer m.mu.RUnlock()
	if namespace != metav1.NamespaceAll {
		return slices.Collect(maps.Values(m.byNamespace[namespace]))
	}
	for _, byName := range m.byNamespace {
		objects = slices.AppendSeq(objects, maps.Values(byName))
	}
	return objects
}

func (m *mirror[T]) update(object T, gone bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	namespace := object.GetNamespace()
	if m.byNamespace == nil {
		m.byNamespace = map[string]map[string]T{}
	}
	if m.byNamespace[namespace] == nil {
		m.byNamespace[namespace] = map[string]T{}
	}
	if m.byNamespace[namespace][object.GetName()] = object; gone {
		delete(m.byNamespace[namespace], object.GetName())
	}
	if len(m.byNamespace[namespace]) == 0 {
		delete(m.byNamespace, namespace)
	}
}

// pointers gives the items of a list the form that a mirror's have.
func pointers[T corev1.Pod | corev1.Node](items []T) (all []*T) {
	for i := range items {
		all = append(all, &items[i])
	}
	return all
}

// follow watches source in the background. For each change it updates m, unless that is nil,
// and then calls changed.
func follow[T metav1.Object, L kube.List](ctx context.Context, s *simulator, source kube.Source[L], m *mirror[T], changed func(object T, gone bool)) {
	w := &watch{list: func(ctx context.Context) (runtime.Object, error) { return source.List(ctx, track.FromCache()) }}
	s.watches = append(s.watches, w)
	s.background(func() {
		kube.Follow(ctx, source, func(object T, gone bool) {
			if m != nil {
				m.update(object, gone)
			}
			changed(object, gone)
			w.seen.Note(object, gone)
		}, func(error) {})
	})
}

// startWatches starts the watches. Each change queues the objects that depend on the changed one, so the
// mirrors may fill in any order.
func (s *simulator) startWatches(ctx context.Context) {
	core := s.client.CoreV1()
	follow(ctx, s, core.Pods(""), &s.pods, s.podChanged)
	follow(ctx, s, core.Nodes(), &s.nodes, func(node *corev1.Node, _ bool) {
		s.enqueue(nodeKind, node)
		s.queue.Add(task{kind: loansKind}, nil)
		s.enqueuePods(metav1.NamespaceAll, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == node.Name })
	})
	follow(ctx, s, s.client.Metadata.Resource(kube.NamespaceKind().GroupVersionResource), &s.namespaces, func(namespace *metav1.PartialObjectMetadata, gone bool) {
		s.states.note(namespace, gone)
		s.enqueue(namespaceKind, namespace)
		s.enqueuePods(namespace.Name, kubelet.Live)
		s.enqueueClaims(namespace.Name)
	})
	for _, kind := range []string{kubelet.SecretKind, kubelet.ConfigMapKind, kubelet.AccountKind} {
		follow(ctx, s, s.client.Metadata.Resource(kube.Core(kind, true).GroupVersionResource), nil, func(object *metav1.PartialObjectMetadata, _ bool) {
			s.enqueueWaitingFor(kind, object)
		})
	}
	follow(ctx, s, core.PersistentVolumeClaims(""), &s.claims, s.claimChanged)
	follow(ctx, s, core.PersistentVolumes(), &s.volumes, func(volume *corev1.PersistentVolume, _ bool) { s.enqueue(volumeKind, volume) })
	follow(ctx, s, s.client.StorageV1().StorageClasses(), &s.classes, func(*storagev1.StorageClass, bool) { s.enqueueClaims(metav1.NamespaceAll) })
	follow(ctx, s, core.Services(""), &s.services, func(service *corev1.Service, gone bool) {
		if s.enqueue(serviceKind, service); gone {
			s.addresses.balancers.release(string(service.UID))
		}
	})
}

func (s *simulator) podChanged(pod *corev1.Pod, gone bool) {
	s.states.note(pod, gone)
	s.enqueue(podKind, pod)
	if len(borrowed(pod)) > 0 {
		s.borrowers.update(pod, gone)
		s.queue.Add(task{kind: loansKind}, nil)
	}
	if gone || kubelet.Finished(pod) {
		s.unmount(pod)
	}
	if gone {
		s.addresses.pods.release(string(pod.UID))
		s.countdowns.cancel(pod.UID)
	}
}

func (s *simulator) claimChanged(claim *corev1.PersistentVolumeClaim, gone bool) {
	s.states.note(claim, gone)
	s.enqueue(claimKind, claim)
	s.enqueueWaitingFor(claimKind, claim)
	if gone {
		s.mounts.forget(claim.UID)
	}
	// This is no timer of the queue's, or Settle would wait for it even if every pod has been scheduled.
	if claim.Status.Phase == corev1.ClaimBound {
		time.AfterFunc(reminderDelay, func() { s.enqueue(boundKind, claim) })
	}
}

func (s *simulator) enqueueClaims(namespace string) {
	for _, claim := range s.claims.list(namespace) {
		s.enqueue(claimKind, claim)
	}
}

func (s *simulator) enqueuePods(namespace string, affected func(*corev1.Pod) bool) {
	for _, pod := range s.pods.list(namespace) {
		if affected(pod) {
			s.enqueue(podKind, pod)
		}
	}
}

func (s *simulator) enqueueWaitingFor(kind string, object metav1.Object) {
	s.enqueuePods(object.GetNamespace(), func(pod *corev1.Pod) bool {
		return slices.Contains(kubelet.References(pod), kubelet.Reference{Kind: kind, Name: object.GetName()}) && kubelet.MayStart(pod, kubelet.Wish{})
	})
}
