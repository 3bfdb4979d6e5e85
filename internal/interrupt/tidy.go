package interrupt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/settle"
)

const (
	// graceTime is how long the operator gets for its part of the clean-up, and tidyTime limits the whole.
	graceTime, tidyTime = 3 * time.Second, 15 * time.Second
	// tidyRounds allows for the operator's reacting to what has been undone.
	tidyRounds = 3
)

// tidy removes what the run has made, and undoes what it has changed.
func (r *run) tidy(ctx context.Context) error {
	forced, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyTime)
	defer cancel()
	s, err := r.look(forced)
	if err != nil {
		return err
	}
	if err := r.disown(forced, s); err != nil {
		return err
	}
	r.letFinalize(ctx, s)
	for range tidyRounds {
		if err := r.removeAll(forced, s); err != nil {
			return err
		}
		r.give(ctx, func(subject settle.Subject, ctx context.Context) error { //nolint:revive // It is a Wait.
			// What the controllers still try in a namespace that has gone cannot matter.
			subject.Own = slices.DeleteFunc(subject.Own, s.namespaces.Has)
			return subject.Drain(ctx)
		})
		s, err = r.look(forced)
		if err != nil {
			return err
		}
		restored, err := r.restoreAll(forced, s)
		if err != nil || !restored && len(s.made()) == 0 {
			return err
		}
	}
	return nil
}

func (r *run) look(ctx context.Context) (snapshot, error) {
	r.operator.CatchUp()
	r.journal.noteStorage()
	return r.journal.look(ctx)
}

// give waits for the operator, but not for long, since it may be the bug that keeps it busy.
func (r *run) give(ctx context.Context, wait Wait) {
	ctx, cancel := context.WithTimeout(ctx, graceTime)
	defer cancel()
	_ = wait(r.subject(), ctx) // Only the scenario is judged.
}

// made returns the objects that the run has created, and that still exist.
func (s snapshot) made() (objects []kube.Object) {
	for _, o := range s.present {
		if s.entries[audit.RefOf(o.Object)].before == nil {
			objects = append(objects, o.Object)
		}
	}
	return objects
}

// letFinalize has the operator clean up what it keeps outside the cluster, while it still has what it needs for that.
func (r *run) letFinalize(ctx context.Context, s snapshot) {
	made := s.made()
	if !slices.ContainsFunc(made, hasOwnFinalizer) {
		return
	}
	owners := sets.New[string]()
	for _, o := range made {
		for _, owner := range o.OwnerReferences {
			owners.Insert(string(owner.UID))
		}
	}
	roots := kube.Filter(made, func(o kube.Object) bool {
		return s.entries[audit.RefOf(o)].byTest && !o.Kind.Is("namespaces") && (hasOwnFinalizer(o) || owners.Has(string(o.UID)))
	})
	_ = kube.ForEach(roots, func(o kube.Object) error { // What fails here is tried again.
		return r.client.Delete(ctx, o, metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)})
	})
	// The retries of an operator that has failed to settle have had their time.
	if r.operatorFailed() {
		r.give(ctx, settle.Subject.Drain)
		return
	}
	r.give(ctx, settle.Subject.Settle)
	r.give(ctx, r.fireTimers)
}

// hasOwnFinalizer reports whether an object has a finalizer that is not one of Kubernetes'.
func hasOwnFinalizer(o kube.Object) bool {
	return slices.ContainsFunc(o.Finalizers, func(name string) bool {
		return !kube.IsCollectorFinalizer(name) && !strings.Contains(name, "kubernetes.io/") && name != apiextensionsv1.CustomResourceCleanupFinalizer
	})
}

// removeAll removes what a snapshot holds, and the rest of its namespaces, whatever holds them.
func (r *run) removeAll(ctx context.Context, s snapshot) error {
	left, doomed := s.made(), kube.UIDs(s.made())
	var obstacle error
	err := kube.Poll(ctx, func() (bool, error) {
		if err := r.removeEach(ctx, left); ctx.Err() == nil {
			obstacle = err
		}
		now, err := r.look(ctx)
		if err != nil {
			return false, err
		}
		left = kube.Filter(now.made(), func(o kube.Object) bool { return doomed.Has(o.UID) || s.namespaces.Has(o.Namespace) })
		return len(left) == 0, nil
	})
	if ctx.Err() == nil {
		return err
	}
	var names []string
	for _, o := range left {
		names = append(names, o.String())
	}
	return errors.Join(fmt.Errorf("after %s, these are left: %s", tidyTime, strings.Join(names, ", ")), obstacle)
}

// removeEach has a namespace swept only once it is empty, since each pass of a sweep can take 100 ms.
func (r *run) removeEach(ctx context.Context, objects []kube.Object) error {
	return kube.ForEach(objects, func(o kube.Object) error {
		err := r.remove(ctx, o)
		if err != nil || !o.Kind.Is("namespaces") || slices.ContainsFunc(objects, func(other kube.Object) bool { return other.Namespace == o.Name }) {
			return err
		}
		return r.Cluster.Sweep(ctx, o)
	})
}

// remove takes the next step in removing an object.
func (r *run) remove(ctx context.Context, o kube.Object) error {
	if !o.Terminating() || o.InGracePeriod() {
		return r.client.DeleteNow(ctx, o)
	}
	needed := o.NeededFinalizers()
	if len(needed) == len(o.Finalizers) {
		return nil
	}
	return r.client.SetFinalizers(ctx, o, needed, metav1.PatchOptions{})
}
