package deletions

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// observeAction turns a controller's request into an entry in the deletion log.
func (r *Record) observeAction(e *audit.Event) {
	switch action, announced := announcement(e); {
	case !e.Succeeded() || e.DryRun || e.ObjectRef.Resource == "":
	case announced:
		r.add(action)
	case e.User.Username == kube.CollectorUser:
		r.observeCollector(e)
	case e.ByNamespaceController():
		r.observeNamespaceController(e)
	case e.ByController():
		r.observeOtherController(e)
	}
}

func newAction(actor, verb string, ref audit.Ref, reason string) Action {
	return Action{Actor: actor, Verb: verb, Resource: ref.GroupResource(), Namespace: ref.Namespace, Name: ref.Name, Reason: reason}
}

func (r *Record) addForNamespace(verb string, ref audit.Ref, reason string) {
	action := newAction(namespaceActor, verb, ref, reason)
	action.asked, _ = r.history.namespaceDeleted.Get(cmp.Or(ref.Namespace, ref.Name))
	r.add(action)
}

func (r *Record) observeCollector(e *audit.Event) {
	ref := e.ObjectRef
	before, _ := r.read.Get(ref)
	switch e.Verb {
	case "get":
		meta := e.Response().Metadata
		r.read.Put(ref, meta)
		if meta.DeletionTimestamp != "" && slices.Contains(meta.Finalizers, metav1.FinalizerDeleteDependents) {
			r.owners.foreground.Put(meta.UID, true)
		}
	case "delete":
		action := newAction(collectorActor, Deleted, ref, "")
		action.uid, action.labels, action.lingers = before.UID, before.Labels, e.Response().Metadata.Holds()
		r.history.noteCollected(ref, before)
		r.addForOwners(action, before.OwnerReferences, "")
	case "patch":
		after := e.Response().Metadata
		r.read.Put(ref, after)
		patch := string(e.RequestObject)
		switch {
		case strings.Contains(patch, `"finalizers"`):
			kept := e.Request().Metadata.Finalizers
			action := newAction(collectorActor, FinalizerRemoved, ref, fmt.Sprintf("%q: no blocking dependent is left", metav1.FinalizerDeleteDependents))
			if slices.Contains(before.Finalizers, metav1.FinalizerOrphanDependents) && !slices.Contains(kept, metav1.FinalizerOrphanDependents) {
				action.Reason = fmt.Sprintf("%q: the dependents of UID %s are orphaned", metav1.FinalizerOrphanDependents, after.UID)
			}
			action.uid, action.labels, action.lingers = after.UID, after.Labels, len(kept) > 0
			action.trigger, _ = r.history.deleted.Get(after.UID)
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
		r.addForOwners(action, removed, ", and another owner remains")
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
	action := newAction(e.Controller(), Deleted, e.ObjectRef, "")
	switch {
	case e.Verb == "delete":
		action.Reason = whyDeleted(e)
	case e.Verb == "update" && e.ObjectRef.Subresource == "" && action.Actor == "pvc-protection-controller":
		// Admission adds the finalizer, so the controller's only write is to remove it.
		action.Verb, action.Reason = FinalizerRemoved, `"kubernetes.io/pvc-protection": no pod uses the claim`
	default:
		return
	}
	action.routine = true
	r.add(action)
}

// whyDeleted returns the reason for a controller's delete, or "" if nothing shows it.
func whyDeleted(e *audit.Event) string {
	deleted := e.Response()
	// The scheduler and the controllers that evict a pod write their reason into it first.
	for _, condition := range deleted.Status.Conditions {
		if condition.Type == string(corev1.DisruptionTarget) && condition.Status == string(corev1.ConditionTrue) {
			return printable.Line(condition.Message)
		}
	}
	// The other workloads also delete a pod in order to replace it.
	if owners := deleted.Metadata.OwnerReferences; e.Controller() == "replicaset-controller" && len(owners) == 1 {
		return kube.OwnerName(owners[0]) + " no longer needs it"
	}
	return ""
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
