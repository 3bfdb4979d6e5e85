package explain

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// startingKinds are the kinds whose warnings are all about getting ready.
var startingKinds = sets.New("v1 Pod", "v1 PersistentVolumeClaim", "apps/v1 Deployment", "apps/v1 ReplicaSet", "apps/v1 StatefulSet", "apps/v1 DaemonSet", "batch/v1 Job")

// Standing returns, newest first, the Warning Events that have been neither overcome nor followed by
// another with the same reason. existing must hold every object of the Events' namespaces.
func (c Cluster) Standing(ctx context.Context, events []corev1.Event, existing []kube.Object) (standing []corev1.Event) {
	objects := map[types.UID]kube.Object{}
	for _, o := range existing {
		objects[o.UID] = o
	}
	type complaint struct {
		about  corev1.ObjectReference
		reason string
	}
	d, seen := newDiagnosis(c), sets.New[complaint]()
	newestFirst := func(a, b corev1.Event) int {
		return cmp.Compare(kube.VersionOf(b.ResourceVersion), kube.VersionOf(a.ResourceVersion))
	}
	for _, event := range slices.SortedFunc(slices.Values(events), newestFirst) {
		key := complaint{about: event.InvolvedObject, reason: event.Reason}
		key.about.ResourceVersion = ""
		if seen.Has(key) {
			continue
		}
		seen.Insert(key)
		var now *subject
		if o, listed := objects[key.about.UID]; listed {
			if s, found := d.read(ctx, o); found {
				now = &s
			}
		}
		if !overcome(event, now) {
			standing = append(standing, event)
		}
	}
	return standing
}

// overcome reports whether an object has got past a warning. now is nil if the object is gone.
func overcome(warning corev1.Event, now *subject) bool {
	about := warning.InvolvedObject
	starting := about.UID != "" && startingKinds.Has(about.APIVersion+" "+about.Kind)
	switch {
	case now == nil:
		return starting
	case warning.Reason == kubelet.InvalidAnnotation:
		return false // The object is ready because its state was ignored.
	case now.IsPod() && warning.Reason == "FailedScheduling":
		// The scheduler keeps an Event's first message, even once the pod waits for something else.
		pod := decode[corev1.Pod](*now)
		current := kubelet.Condition(pod.Status, corev1.PodScheduled).Message
		return pod.Spec.NodeName != "" || current != "" && current != warning.Message
	default:
		// Other objects can be warned of while they stay ready.
		return judge(*now).lack == "" && (starting || kube.VersionOf(now.ResourceVersion) > kube.VersionOf(warning.ResourceVersion))
	}
}
