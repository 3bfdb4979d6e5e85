package nodes

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// longestEventPrefix leaves room for a hash in an object's name.
const longestEventPrefix = 200

// warn records a Warning Event. The Event's name is derived from its content, so repeating a
// warning creates no second Event.
func (s *simulator) warn(ctx context.Context, kind string, object metav1.Object, reason, message string) {
	about := corev1.ObjectReference{APIVersion: "v1", Kind: kind, Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID()}
	source := corev1.EventSource{Component: kube.UserAgent}
	if pod, isPod := object.(*corev1.Pod); isPod {
		source = corev1.EventSource{Component: "kubelet", Host: pod.Spec.NodeName}
	} else if kind == namespaceKind {
		about.Namespace = about.Name
	}
	hash := sha256.Sum256(fmt.Appendln(nil, about.UID, reason, message))
	event := &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("%.*s.%x", longestEventPrefix, about.Name, hash[:8])},
		InvolvedObject: about, Source: source, Type: corev1.EventTypeWarning, Reason: reason, Message: message,
		FirstTimestamp: now(), LastTimestamp: now(), Count: 1,
	}
	// As on a real cluster, an Event that cannot be written holds nothing up.
	_, _ = s.client.CoreV1().Events(cmp.Or(about.Namespace, metav1.NamespaceDefault)).Create(ctx, event, metav1.CreateOptions{})
}

func (s *simulator) warnOfAnnotation(ctx context.Context, kind string, object metav1.Object, annotation string, problem error) {
	s.warn(ctx, kind, object, kubelet.InvalidAnnotation, fmt.Sprintf("the annotation %s is ignored: %v", annotation, problem))
}

func (s *simulator) warnOfFailure(ctx context.Context, kind string, object metav1.Object, err error) {
	s.warn(ctx, kind, object, "SimulationFailed", fmt.Sprint("kcmenv's simulation failed to update this object: ", err))
}
