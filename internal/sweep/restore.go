package sweep

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	utiljson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// mostRestores is how often Reset undoes changes to an object once the test's objects are gone.
// What comes back even then is the work of a running controller, and not the test's.
const mostRestores = 2

var (
	errOwnerNeverReturns = errors.New("its owner is gone for good")
	errIgnored           = errors.New("the API server accepts its old content, but does not store it")
)

func entryOf(kind kube.Kind, object *unstructured.Unstructured) (entry, error) {
	content, err := object.MarshalJSON()
	if err != nil {
		return entry{}, err
	}
	return newEntry(kind, content)
}

// remember makes what the API server has stored the entry. It may have changed defaults and generations.
func (r *reset) remember(e entry, stored *unstructured.Unstructured) error {
	updated, err := entryOf(e.Kind, stored)
	if err == nil && updated.content != nil {
		r.baseline.update(updated)
	}
	return err
}

// original returns an entry's content, with the UIDs that other kept objects have now in place of
// those that they had. Its own, which a Job also has in its selector, becomes uid, or is left out for "".
func (r *reset) original(ctx context.Context, e entry, uid types.UID) (*unstructured.Unstructured, error) {
	var content fields
	if err := utiljson.Unmarshal(e.content, &content); err != nil {
		return nil, err
	}
	var errs []error
	replaced, _ := mapStrings(content, func(text string) (string, bool) {
		key, known := r.baseline.nameOfUID(types.UID(text))
		if !known {
			return text, true
		}
		if key == nameOf(e.Object) {
			return string(uid), uid != ""
		}
		now, err := r.uidNow(ctx, r.entries[key], types.UID(text))
		errs = append(errs, err)
		return string(now), true
	})
	object := &unstructured.Unstructured{}
	object.Object, _ = replaced.(fields)
	object.SetGroupVersionKind(e.Kind.GroupKind().WithVersion(e.Kind.Version))
	return object, errors.Join(errs...)
}

// uidNow returns the UID of the object that has taken the place of one with an old UID.
func (r *reset) uidNow(ctx context.Context, e entry, old types.UID) (types.UID, error) {
	if !e.comesBack() {
		return old, nil
	}
	o, exists, err := r.Client.Get(ctx, e.Kind, e.Namespace, e.Name, "")
	if err == nil && (!exists || o.Terminating()) {
		err = fmt.Errorf("it waits for %s to come back", e.Object)
	}
	return o.UID, err
}

// restore undoes what tests have changed in a kept object.
func (r *reset) restore(ctx context.Context, o kube.Object) error {
	e := r.entries[nameOf(o)]
	now, err := r.Client.Whole(e.Object).Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	was, err := r.original(ctx, e, now.GetUID())
	if err != nil {
		return err
	}
	wanted := undo(was, now)
	if reflect.DeepEqual(wanted, now) {
		e.UID, e.ResourceVersion = now.GetUID(), now.GetResourceVersion()
		r.baseline.update(e)
		return nil
	}
	if r.isMaintained(o) {
		return nil
	}
	r.noteWrite(o)
	stored, err := r.write(ctx, e, wanted, now)
	// Some fields cannot be changed back, so the object has to go and come back.
	immutable := apierrors.IsInvalid(err) && !kube.RefusedByAdmission(err) || errors.Is(err, errIgnored)
	if immutable && !o.Kind.Is("namespaces") {
		return r.Client.DeleteNow(ctx, o)
	}
	if err != nil {
		return err
	}
	r.countRestore(o)
	return r.remember(e, stored)
}

// write updates those parts of an object that differ from what is wanted.
func (r *reset) write(ctx context.Context, e entry, wanted, now *unstructured.Unstructured) (*unstructured.Unstructured, error) {
	before := now.GetResourceVersion()
	for _, subresource := range subresourcesOf(e.Kind) {
		if reflect.DeepEqual(part(wanted, subresource), part(now, subresource)) {
			continue
		}
		wanted.SetResourceVersion(now.GetResourceVersion())
		wanted.SetManagedFields(nil)
		stored, err := r.Client.Whole(e.Object).Update(ctx, wanted, metav1.UpdateOptions{}, subresource...)
		// A kind without that subresource has had its status written with the rest.
		if len(subresource) > 0 && apierrors.IsNotFound(err) {
			stored, err = r.Client.Whole(e.Object).Update(ctx, wanted, metav1.UpdateOptions{})
		}
		if err != nil {
			return nil, err
		}
		now = stored
	}
	if now.GetResourceVersion() == before {
		return now, errIgnored
	}
	return now, nil
}

// subresourcesOf returns the paths, below an object's own, at which its parts are written.
func subresourcesOf(kind kube.Kind) [][]string {
	if kind.Is("namespaces") {
		return [][]string{nil, {"finalize"}, {"status"}}
	}
	return [][]string{nil, {"status"}}
}

// part returns what is written at a subresource.
func part(object *unstructured.Unstructured, subresource []string) fields {
	switch {
	case slices.Contains(subresource, "status"):
		return fields{"status": object.Object["status"]}
	case slices.Contains(subresource, "finalize"):
		return fields{"spec": object.Object["spec"]}
	default:
		rest := maps.Clone(object.Object)
		delete(rest, "status")
		return rest
	}
}

// recreate brings back a kept object that has been deleted.
func (r *reset) recreate(ctx context.Context, o kube.Object) error {
	e := r.entries[nameOf(o)]
	if err := r.checkOwners(ctx, e); errors.Is(err, errOwnerNeverReturns) {
		e.content = nil
		r.baseline.update(e)
		return nil
	} else if err != nil {
		return err
	}
	was, err := r.original(ctx, e, "")
	if err != nil {
		return err
	}
	fresh := was.DeepCopy()
	for _, key := range []string{"resourceVersion", "creationTimestamp", "generation", "managedFields"} {
		unstructured.RemoveNestedField(fresh.Object, "metadata", key)
	}
	if o.Kind.Is("persistentvolumeclaims") {
		r.unbind(fresh)
	}
	r.noteWrite(o)
	created, err := r.Client.Whole(e.Object).Create(ctx, fresh, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	// A create drops the status. If it cannot be written now, the next pass restores it.
	wanted := created.DeepCopy()
	if status, has := undo(was, created).Object["status"]; has {
		wanted.Object["status"] = status
	}
	stored, err := r.write(ctx, e, wanted, created)
	if err != nil && !errors.Is(err, errIgnored) {
		return err
	}
	return r.remember(e, stored)
}

// unbind has a claim ask for a new volume, if the one that it was given does not come back.
func (r *reset) unbind(claim *unstructured.Unstructured) {
	volume, _, _ := unstructured.NestedString(claim.Object, "spec", "volumeName")
	annotations := claim.GetAnnotations()
	if annotations["pv.kubernetes.io/bound-by-controller"] == "" || r.entries[nameOf(kube.Named(kube.Core("PersistentVolume", false), "", volume))].comesBack() {
		return
	}
	maps.DeleteFunc(annotations, func(key, _ string) bool { return strings.HasPrefix(key, "pv.kubernetes.io/") })
	claim.SetAnnotations(annotations)
	unstructured.RemoveNestedField(claim.Object, "spec", "volumeName")
}

// checkOwners returns errOwnerNeverReturns if the garbage collector would delete an object again.
func (r *reset) checkOwners(ctx context.Context, e entry) error {
	for _, owner := range e.OwnerReferences {
		key, known := r.baseline.nameOfUID(owner.UID)
		if known && r.entries[key].comesBack() {
			return nil
		}
		kind, served := r.api.OwnerKind(owner)
		if !served {
			return nil
		}
		if _, exists, err := r.Client.Get(ctx, kind, e.Namespace, owner.Name, owner.UID); exists || err != nil {
			return err
		}
	}
	if len(e.OwnerReferences) > 0 {
		return errOwnerNeverReturns
	}
	return nil
}

func (r *reset) countRestore(o kube.Object) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// The test's objects wait for admission to settle, so that cannot wait for them.
	if r.cleared || isAdmission(o) {
		r.restores[o.UID]++
	}
}

// isMaintained reports whether something keeps changing an object, and if so says that it stays changed.
func (r *reset) isMaintained(o kube.Object) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.restores[o.UID] < mostRestores {
		return false
	}
	r.Logger.Warn(errors.New("a running controller makes it again each time; stop that first to have it undone"), "Reset leaves a change to "+o.String())
	return true
}

// hasDependents reports whether the baseline has objects that some of the given ones own.
func (e entries) hasDependents(owners sets.Set[types.UID]) bool {
	for _, each := range e {
		if slices.ContainsFunc(each.OwnerReferences, func(owner metav1.OwnerReference) bool { return owners.Has(owner.UID) }) {
			return true
		}
	}
	return false
}
