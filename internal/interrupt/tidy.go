package interrupt

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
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
	r.letFinalize(ctx, s)
	for range tidyRounds {
		if err := r.removeAll(forced, s); err != nil {
			return err
		}
		r.give(ctx, settle.Subject.Drain)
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
	r.journal.noteVolumes(sets.KeySet(r.journal.page().deleted))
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
		if err := kube.ForEach(left, func(o kube.Object) error { return r.remove(ctx, o, s.namespaces.Has(o.Namespace)) }); ctx.Err() == nil {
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

// remove takes the next step in removing an object. One that is swept goes with its namespace.
func (r *run) remove(ctx context.Context, o kube.Object, swept bool) error {
	if !o.Terminating() && !swept {
		options := metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0), PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)}
		if err := r.client.Delete(ctx, o, options); err != nil {
			return err
		}
	}
	if o.Kind.Is("namespaces") {
		if err := r.Cluster.Sweep(ctx, o); err != nil {
			return err
		}
	}
	// Without its own finalizer, a CRD would leave its objects in etcd.
	needed := slices.DeleteFunc(slices.Clone(o.Finalizers), func(name string) bool { return name != apiextensionsv1.CustomResourceCleanupFinalizer })
	if !o.Terminating() || len(needed) == len(o.Finalizers) {
		return nil
	}
	return r.client.SetFinalizers(ctx, o, needed, metav1.PatchOptions{})
}

// restoreAll puts the objects that are older than the run back as they were. It reports whether any needed that.
func (r *run) restoreAll(ctx context.Context, s snapshot) (restored bool, _ error) {
	present := map[audit.Ref]found{}
	for _, o := range s.present {
		present[audit.RefOf(o.Object)] = o
	}
	// Namespaces and CRDs come before what is in them.
	entries := slices.SortedFunc(maps.Values(s.entries), func(a, b entry) int { return strings.Compare(a.Namespace, b.Namespace) })
	for _, e := range entries {
		now, exists := present[audit.RefOf(e.Object)]
		// What a controller has made and then lost is for it to make again.
		if e.before == nil || exists && !e.differsFrom(now) || !exists && metav1.GetControllerOf(e.before) != nil {
			continue
		}
		restored = true
		if err := r.restore(ctx, e); err != nil {
			return true, fmt.Errorf("restore %s %s, which is older than the run: %w", e.before.GetKind(), kube.QualifiedName(e.Namespace, e.Name), err)
		}
	}
	return restored, nil
}

func (e entry) differsFrom(now found) bool {
	nudged := slices.ContainsFunc(now.content.GetManagedFields(), func(writer metav1.ManagedFieldsEntry) bool { return writer.Manager == kube.NudgeManager })
	return nudged || slices.ContainsFunc(outcome.Changes(fieldsOf(e.before), fieldsOf(now.content)), func(field outcome.Field) bool {
		return e.status || !outcome.Within(field.Path, "status")
	})
}

func (r *run) restore(ctx context.Context, e entry) error {
	var obstacle error
	err := kube.Poll(ctx, func() (bool, error) {
		obstacle = r.putBack(ctx, e)
		return obstacle == nil, nil
	})
	if err != nil {
		return obstacle
	}
	return nil
}

var errReplacing = errors.New("it cannot be changed back, and has not gone yet")

func (r *run) putBack(ctx context.Context, e entry) error {
	objects, wanted := r.client.Whole(e.Object), e.before.DeepCopy()
	now, exists, err := r.client.Get(ctx, e.Kind, e.Namespace, e.Name, "")
	if err != nil {
		return err
	}
	wanted.SetUID(now.UID)
	wanted.SetResourceVersion(now.ResourceVersion)
	switch {
	case !exists:
		wanted, err = objects.Create(ctx, wanted, metav1.CreateOptions{})
	case now.Terminating() && e.before.GetDeletionTimestamp() == nil:
		return errors.Join(errReplacing, r.remove(ctx, now, false))
	default:
		wanted, err = objects.Update(ctx, wanted, metav1.UpdateOptions{})
	}
	// The object has a field that cannot be changed back.
	if exists && apierrors.IsInvalid(err) {
		return errors.Join(err, r.remove(ctx, now, false))
	}
	if err != nil || !e.status {
		return err
	}
	wanted.Object["status"] = e.before.Object["status"]
	_, err = objects.UpdateStatus(ctx, wanted, metav1.UpdateOptions{})
	return err
}
