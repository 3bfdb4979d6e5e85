package sweep

import (
	"context"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	sweepActor = "FastNamespaceDeletion"

	// If the audit log is missing or incomplete, a sweep cannot see when earlier writes
	// have finished, and waits for a fixed time instead. A webhook can hold up a write for
	// seconds. So with webhooks, the sweep waits out the namespace controller's own delay
	// and its first attempt to empty the namespace.
	blindDelay            = 150 * time.Millisecond
	blindDelayWithWebhook = 7 * time.Second
)

// Sweep starts emptying and finalizing a terminating namespace, and completing the deletion
// of its pods. If a sweep of the namespace is already running, Sweep wakes it.
func (s *Sweeper) Sweep(namespace kube.Object) {
	t := s.sweep(namespace)
	t.finishPods.Store(true)
	t.awaken()
}

// Hasten is like Sweep, but does only what the namespace controller would do a few seconds later.
func (s *Sweeper) Hasten(namespace kube.Object) { s.sweep(namespace) }

func (s *Sweeper) sweep(namespace kube.Object) *task {
	s.timer.saw(namespace.Name, time.Now())
	return s.spawn(namespace.UID, func(ctx context.Context, t *task) {
		work := sweep{Sweeper: s, task: t, objects: tracker{Sweeper: s, namespace: namespace.Name}, namespace: namespace, began: time.Now()}
		work.repeat(ctx)
	})
}

// A sweep is the work of emptying and finalizing one namespace.
type sweep struct {
	*Sweeper
	*task
	namespace kube.Object
	began     time.Time
	objects   tracker

	// The API server refuses creates once the namespace is deleted, but a create that it
	// admitted just before may finish later. earlier holds the audit ids of those
	// unfinished writes. It is valid once asked is set.
	earlier []string
	asked   bool
}

// pass makes one attempt: it deletes what is in the namespace, or finalizes the namespace
// if it is empty. It discards errors, because they may be temporary, and WaitForDeletion
// explains those that persist.
func (s *sweep) pass(ctx context.Context) outcome {
	logged := s.Writes.Works(ctx, s.Client)
	settled, err := s.writesSettled(ctx, logged)
	if err != nil {
		return outcome{obstructed: true}
	}
	api, err := s.Client.Discover(ctx)
	if err != nil {
		return outcome{obstructed: true}
	} else if len(api.Unavailable) > 0 {
		s.watchAPIServices()
	}
	found := s.objects.look(ctx, api, logged)
	s.objects.advance(found, found.Objects)
	// Check the namespace after listing, to be sure that the listed objects do not belong
	// to a new namespace of the same name.
	namespace, err := s.Client.CoreV1().Namespaces().Get(ctx, s.namespace.Name, metav1.GetOptions{})
	if err != nil && !apierrors.IsNotFound(err) {
		return outcome{obstructed: true}
	} else if err != nil || namespace.UID != s.namespace.UID || !slices.Contains(namespace.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return outcome{over: true}
	}

	switch {
	case len(found.Objects) > 0:
		return outcome{left: found.Listing, obstructed: s.delete(ctx, found.Listing) != nil}
	case len(found.Failed) > 0 || len(api.Unavailable) > 0:
		return outcome{obstructed: true}
	case !found.complete, !settled, s.Writes.Emptying(namespace.Name), s.timer.busy(namespace.Name, time.Now(), logged):
		return outcome{}
	}
	err = s.finalize(ctx, namespace)
	return outcome{over: err == nil, obstructed: err != nil && !apierrors.IsConflict(err)}
}

func (s *sweep) finalize(ctx context.Context, namespace *corev1.Namespace) error {
	namespace.Spec.Finalizers = slices.DeleteFunc(namespace.Spec.Finalizers, func(name corev1.FinalizerName) bool { return name == corev1.FinalizerKubernetes })
	return s.record(ctx, deletions.Action{Actor: sweepActor, Verb: deletions.FinalizerRemoved, Reason: deletions.NamespaceEmpty}, s.namespace, func(ctx context.Context) (bool, error) {
		_, err := s.Client.CoreV1().Namespaces().Finalize(ctx, namespace, metav1.UpdateOptions{})
		return err == nil, err
	})
}

func (s *sweep) delete(ctx context.Context, listing kube.Listing) error {
	objects, finishPods := listing.Objects, s.finishPods.Load()
	if s.PodsFirst() && slices.ContainsFunc(objects, kube.Object.IsPod) {
		objects = kube.Filter(objects, kube.Object.IsPod)
	}
	return kube.ForEach(objects, func(o kube.Object) error {
		if finishPods && o.InGracePeriod() {
			return s.finishPod(ctx, o)
		} else if finishPods && o.IsPod() && o.Terminating() && slices.Contains(o.Finalizers, batchv1.JobTrackingFinalizer) {
			return s.failJobPod(ctx, o)
		}
		// A terminating object is deleted again only if it has one of the garbage collector's
		// finalizers. A background delete drops those, and the namespace controller does the same.
		if o.Terminating() && !slices.ContainsFunc(o.Finalizers, kube.IsCollectorFinalizer) {
			return nil
		}
		return s.deleteAndNote(ctx, sweepActor, o, metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)}, deletions.NamespaceDeleted(o.Namespace))
	})
}

// writesSettled reports whether every write that began before the deletion has ended.
func (s *sweep) writesSettled(ctx context.Context, logged bool) (bool, error) {
	if s.asked && len(s.earlier) == 0 {
		return true, nil
	}
	writes, complete := s.Writes.Unfinished(s.namespace.Name)
	if !logged || !complete {
		return s.blindDelayOver(ctx)
	}
	if !s.asked {
		s.earlier, s.asked = writes, true
	}
	s.earlier = slices.DeleteFunc(s.earlier, func(id string) bool { return !slices.Contains(writes, id) })
	return len(s.earlier) == 0, nil
}

func (s *sweep) blindDelayOver(ctx context.Context) (bool, error) {
	if waited := time.Since(s.began); waited < blindDelay || waited > blindDelayWithWebhook {
		return waited > blindDelayWithWebhook, nil
	}
	hooked, err := s.Client.HasAdmissionWebhooks(ctx)
	return err == nil && !hooked, err
}
