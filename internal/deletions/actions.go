package deletions

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	collectorActor = "garbage collector"
	namespaceActor = "namespace controller"
)

// observeAction turns a controller's request into an entry in the deletion log.
func (r *Record) observeAction(e *audit.Event) {
	switch action, announced := announcement(e); {
	case !e.Succeeded() || e.DryRun || e.ObjectRef.Resource == "":
	case announced:
		r.add(action)
	case e.Creates():
		r.noteWrite(e.ObjectRef, true)
		r.observeCreate(e)
	case e.User.Username == kube.CollectorUser:
		r.observeCollector(e)
	case e.ByNamespaceController():
		r.observeNamespaceController(e)
	case e.ByController():
		r.observeOtherController(e)
	case e.Verb == "update" || e.Verb == "patch":
		r.noteWrite(e.ObjectRef, false)
	}
}

func newAction(actor, verb string, ref audit.Ref, reason string) Action {
	return Action{Actor: actor, Verb: verb, Resource: ref.GroupResource(), Namespace: ref.Namespace, Name: ref.Name, Reason: reason}
}

func (r *Record) addForNamespace(verb string, ref audit.Ref, reason string) {
	action := newAction(namespaceActor, verb, ref, reason)
	action.asked, _ = r.history.namespaceDeleted.get(cmp.Or(ref.Namespace, ref.Name))
	r.add(action)
}

func (r *Record) observeCollector(e *audit.Event) {
	ref := e.ObjectRef
	before, _ := r.read.get(ref)
	switch e.Verb {
	case "get":
		meta := e.Response().Metadata
		r.read.put(ref, meta)
		if meta.DeletionTimestamp != "" && slices.Contains(meta.Finalizers, metav1.FinalizerDeleteDependents) {
			r.owners.foreground.put(meta.UID, true)
		}
	case "delete":
		action := newAction(collectorActor, Deleted, ref, "")
		action.uid = before.UID
		r.history.noteCollected(ref, before)
		r.addForOwners(e, action, before.OwnerReferences, "")
	case "patch":
		after := e.Response().Metadata
		r.read.put(ref, after)
		patch := string(e.RequestObject)
		switch {
		case strings.Contains(patch, `"finalizers"`):
			kept := e.Request().Metadata.Finalizers
			action := newAction(collectorActor, FinalizerRemoved, ref, fmt.Sprintf("%q: no blocking dependent is left", metav1.FinalizerDeleteDependents))
			if slices.Contains(before.Finalizers, metav1.FinalizerOrphanDependents) && !slices.Contains(kept, metav1.FinalizerOrphanDependents) {
				action.Reason = fmt.Sprintf("%q: the dependents of UID %s are orphaned", metav1.FinalizerOrphanDependents, after.UID)
			}
			action.uid = after.UID
			r.add(action)
		case strings.Contains(patch, `"ownerReferences"`):
			r.observeRelease(e, before, after)
		}
	}
}

func (r *Record) observeRelease(e *audit.Event, before, after audit.Meta) {
	action := newAction(collectorActor, OwnerRemoved, e.ObjectRef, "its owner was deleted with the orphan policy")
	action.uid = after.UID
	removed := slices.DeleteFunc(slices.Clone(before.OwnerReferences), func(old metav1.OwnerReference) bool {
		return slices.ContainsFunc(after.OwnerReferences, func(kept metav1.OwnerReference) bool { return kept.UID == old.UID })
	})
	// The garbage collector orphans an object without reading it first. The owner is then known
	// only from the patch, and only for a built-in kind, which gets a strategic merge patch.
	patched := e.Request().Metadata.OwnerReferences
	switch {
	case before.UID == after.UID && len(removed) > 0 && len(after.OwnerReferences) > 0:
		r.addForOwners(e, action, removed, ", and another owner remains")
	case len(patched) > 0 && strings.Contains(string(e.RequestObject), `"$patch"`):
		action.Reason = fmt.Sprintf("owner with UID %s was deleted with the orphan policy", printable.Name(string(patched[0].UID)))
		r.add(action)
	case before.UID == after.UID && len(removed) == 0:
		// The patch only made references non-blocking.
	default:
		r.add(action)
	}
}

// observeOtherController records a deletion or a finalizer's removal by any other controller. That
// is routine work, so it is logged only if a later request gets NotFound for the object.
func (r *Record) observeOtherController(e *audit.Event) {
	action := newAction(e.Controller(), Deleted, e.ObjectRef, "that controller is among those chosen")
	switch {
	case e.Verb == "delete" && e.User.Username == kube.SchedulerUser:
		action.Reason = "a pod of higher priority needs its place"
	case e.Verb == "delete":
		if owners := e.Response().Metadata.OwnerReferences; len(owners) > 0 {
			action.Reason = kube.OwnerName(owners[0]) + " no longer needs it"
		}
	case e.Verb == "update" && e.ObjectRef.Subresource == "" && action.Actor == "pvc-protection-controller":
		// Admission adds the finalizer, so the controller's only write is to remove it.
		action.Verb, action.Reason = FinalizerRemoved, `"kubernetes.io/pvc-protection": no pod uses the claim`
	default:
		return
	}
	action.routine = true
	r.add(action)
}

func (r *Record) observeNamespaceController(e *audit.Event) {
	ref := e.ObjectRef
	switch {
	case ref.Subresource == "finalize":
		r.addForNamespace(FinalizerRemoved, ref, NamespaceEmpty)
	case e.Verb == "delete":
		r.addForNamespace(Deleted, ref, NamespaceDeleted(ref.Namespace))
	case e.Verb == "deletecollection":
		for _, item := range e.Response().Items {
			// On each retry, the controller deletes again whatever a finalizer holds.
			// Record only the first deletion.
			if ref.Name = item.Metadata.Name; item.Metadata.DeletionTimestamp == "" {
				r.addForNamespace(Deleted, ref, NamespaceDeleted(ref.Namespace))
			}
		}
	}
}
