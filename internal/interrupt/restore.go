package interrupt

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
)

var errGuarded = errors.New("kcmtest.Interrupt is cleaning up, and keeps this object because it is older than the run")

// disown puts back the older objects that the run's have adopted, which would be collected along with
// those. The operator may not write them again, or it would adopt them anew.
func (r *run) disown(ctx context.Context, s snapshot) error {
	made := kube.UIDs(s.made())
	for _, o := range s.present {
		e := s.entries[audit.RefOf(o.Object)]
		if e.before == nil || !slices.ContainsFunc(o.OwnerReferences, func(owner metav1.OwnerReference) bool { return made.Has(owner.UID) }) {
			continue
		}
		r.locked(func() { r.guarded.Insert(audit.RefOf(o.Object)) })
		if err := r.restore(ctx, e); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) guards(ref audit.Ref) (guarded bool) {
	r.locked(func() { guarded = r.guarded.Has(ref.Whole()) })
	return guarded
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
			return true, err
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
		return fmt.Errorf("restore %s %s, which is older than the run: %w", e.before.GetKind(), kube.QualifiedName(e.Namespace, e.Name), obstacle)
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
		return errors.Join(errReplacing, r.removeEach(ctx, []kube.Object{now}))
	default:
		wanted, err = objects.Update(ctx, wanted, metav1.UpdateOptions{})
	}
	// The object has a field that cannot be changed back.
	if exists && apierrors.IsInvalid(err) {
		return errors.Join(err, r.removeEach(ctx, []kube.Object{now}))
	}
	if err != nil || !e.status {
		return err
	}
	wanted.Object["status"] = e.before.Object["status"]
	_, err = objects.UpdateStatus(ctx, wanted, metav1.UpdateOptions{})
	return err
}
