package nodes

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

// states reads the states of pods and volumes from annotations. For a value that cannot be read it gives
// the object's last one that could, so that a typing mistake releases nothing. The zero value is empty.
type states struct {
	mu   sync.Mutex
	last map[types.UID]annotated
}

type annotated struct {
	pods    kubelet.Rules
	volumes volumes.State
}

func (s *states) of(object metav1.Object) annotated {
	s.mu.Lock()
	now := s.last[object.GetUID()]
	s.mu.Unlock()
	if rules, err := kubelet.ParseRules(object.GetAnnotations()[kubelet.StateAnnotation]); err == nil {
		now.pods = rules
	}
	if state, err := volumes.ParseState(object.GetAnnotations()[volumes.StateAnnotation]); err == nil {
		now.volumes = state
	}
	return now
}

// note must be called with each version of a pod, a claim or a namespace, in order.
func (s *states) note(object metav1.Object, gone bool) {
	now := s.of(object)
	s.mu.Lock()
	defer s.mu.Unlock()
	if gone || len(now.pods) == 0 && now.volumes == "" {
		delete(s.last, object.GetUID())
		return
	}
	if s.last == nil {
		s.last = map[types.UID]annotated{}
	}
	s.last[object.GetUID()] = now
}

func (s *simulator) wishFor(pod, namespace metav1.Object) kubelet.Wish {
	return kubelet.Wish{Own: s.states.of(pod).pods, OfNamespace: s.states.of(namespace).pods}
}

// mirroredWish is wishFor with the namespace as far as the simulator has seen it.
func (s *simulator) mirroredWish(pod metav1.Object) kubelet.Wish {
	namespace, known := s.namespaces.get("", pod.GetNamespace())
	if !known {
		namespace = &metav1.PartialObjectMetadata{}
	}
	return s.wishFor(pod, namespace)
}

func (s *simulator) warnOfUnreadable(ctx context.Context, kind string, object metav1.Object) {
	if _, err := kubelet.ParseRules(object.GetAnnotations()[kubelet.StateAnnotation]); err != nil {
		s.warnOfAnnotation(ctx, kind, object, kubelet.StateAnnotation, err)
	}
	if _, err := volumes.ParseState(object.GetAnnotations()[volumes.StateAnnotation]); err != nil {
		s.warnOfAnnotation(ctx, kind, object, volumes.StateAnnotation, err)
	}
}

func (s *simulator) checkNamespace(ctx context.Context, namespace *metav1.PartialObjectMetadata) error {
	s.warnOfUnreadable(ctx, namespaceKind, namespace)
	return nil
}
