package audit

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// sweepGap is longer than any pause between the requests that the namespace controller
// makes while it empties a namespace once.
const sweepGap = 2 * time.Second

const (
	collectorActor = "garbage collector"
	namespaceActor = "namespace controller"
)

// actions turns the controllers' requests into entries in the deletion log.
type actions struct {
	record    *Record
	history   *history
	findOwner OwnerFinder
	// read holds each object's metadata as the garbage collector last saw it.
	read recent[objectRef, objectMeta]
	// foreground holds the owners that the garbage collector saw in foreground deletion,
	// waiting for their dependents.
	foreground recent[types.UID, bool]
	// found caches the results of findOwner.
	found recent[types.UID, kube.Object]
	// collected maps an owner's name to the last of its dependents that the garbage
	// collector deleted.
	collected recent[objectRef, collected]
	// swept is when the namespace controller was last at work in each namespace.
	swept map[string]time.Time
}

func (a *actions) observe(e *event) {
	switch action, announced := e.announced(); {
	case !e.succeeded() || e.DryRun || e.ObjectRef.Resource == "":
	case announced:
		a.record.Add(action)
	case e.creates():
		a.record.noteWrite(e.ObjectRef, true)
		a.observeCreate(e)
	case e.User.Username == kube.CollectorUser:
		a.observeCollector(e)
	case e.byController() && e.controller() == "namespace-controller":
		a.observeNamespaceController(e)
	case e.byController():
		a.observeOtherController(e)
	case e.Verb == "update" || e.Verb == "patch":
		a.record.noteWrite(e.ObjectRef, false)
	}
}

func newAction(actor, verb string, ref objectRef, reason string) Action {
	return Action{Actor: actor, Verb: verb, Resource: ref.groupResource(), Namespace: ref.Namespace, Name: ref.Name, Reason: reason}
}

func (a *actions) addForNamespace(verb string, ref objectRef, reason string) {
	action := newAction(namespaceActor, verb, ref, reason)
	action.asked, _ = a.history.namespaceDeleted.get(cmp.Or(ref.Namespace, ref.Name))
	a.addWithHistory(action)
}

func (a *actions) addWithHistory(action Action) {
	_, hadStatus := a.history.statusWritten.get(action.ref())
	action.WasPending = action.Resource.String() == "pods" && action.Verb == Deleted && !hadStatus
	a.record.Add(action)
}

func (a *actions) observeCollector(e *event) {
	ref := e.ObjectRef
	before, _ := a.read.get(ref)
	switch e.Verb {
	case "get":
		meta := e.response().Metadata
		a.read.put(ref, meta)
		if meta.DeletionTimestamp != "" && slices.Contains(meta.Finalizers, metav1.FinalizerDeleteDependents) {
			a.foreground.put(meta.UID, true)
		}
	case "delete":
		action := newAction(collectorActor, Deleted, ref, "")
		action.uid = before.UID
		a.addForOwners(e, action, before.OwnerReferences, "")
	case "patch":
		after := e.response().Metadata
		a.read.put(ref, after)
		patch := string(e.RequestObject)
		switch {
		case strings.Contains(patch, `"finalizers"`):
			kept := decodeBody(e.RequestObject).Metadata.Finalizers
			action := newAction(collectorActor, FinalizerRemoved, ref, fmt.Sprintf("%q: no blocking dependent is left", metav1.FinalizerDeleteDependents))
			if slices.Contains(before.Finalizers, metav1.FinalizerOrphanDependents) && !slices.Contains(kept, metav1.FinalizerOrphanDependents) {
				action.Reason = fmt.Sprintf("%q: the dependents of UID %s are orphaned", metav1.FinalizerOrphanDependents, after.UID)
			}
			action.uid = after.UID
			a.record.Add(action)
		case strings.Contains(patch, `"ownerReferences"`):
			a.observeRelease(e, before, after)
		}
	}
}

func (a *actions) observeRelease(e *event, before, after objectMeta) {
	action := newAction(collectorActor, OwnerRemoved, e.ObjectRef, "its owner was deleted with the orphan policy")
	action.uid = after.UID
	removed := slices.DeleteFunc(slices.Clone(before.OwnerReferences), func(old metav1.OwnerReference) bool {
		return slices.ContainsFunc(after.OwnerReferences, func(kept metav1.OwnerReference) bool { return kept.UID == old.UID })
	})
	// The garbage collector orphans an object without reading it first. The owner is then known
	// only from the patch, and only for a built-in kind, which gets a strategic merge patch.
	patched := decodeBody(e.RequestObject).Metadata.OwnerReferences
	switch {
	case before.UID == after.UID && len(removed) > 0 && len(after.OwnerReferences) > 0:
		a.addForOwners(e, action, removed, ", and another owner remains")
	case len(patched) > 0 && strings.Contains(string(e.RequestObject), `"$patch"`):
		action.Reason = fmt.Sprintf("owner with UID %s was deleted with the orphan policy", printable.Name(string(patched[0].UID)))
		a.record.Add(action)
	case before.UID == after.UID && len(removed) == 0:
		// The patch only made references non-blocking.
	default:
		a.record.Add(action)
	}
}

// observeOtherController records a deletion or a finalizer's removal by any other controller. That
// is routine work, so it is logged only if a later request gets NotFound for the object.
func (a *actions) observeOtherController(e *event) {
	action := newAction(e.controller(), Deleted, e.ObjectRef, "that controller is among those chosen")
	switch {
	case e.Verb == "delete" && e.User.Username == kube.SchedulerUser:
		action.Reason = "a pod of higher priority needs its place"
	case e.Verb == "delete":
		if owners := e.response().Metadata.OwnerReferences; len(owners) > 0 {
			action.Reason = kube.OwnerName(owners[0]) + " no longer needs it"
		}
	case e.Verb == "update" && e.ObjectRef.Subresource == "" && action.Actor == "pvc-protection-controller":
		// Admission adds the finalizer, so the controller's only write is to remove it.
		action.Verb, action.Reason = FinalizerRemoved, `"kubernetes.io/pvc-protection": no pod uses the claim`
	default:
		return
	}
	action.routine = true
	a.addWithHistory(action)
}

func (a *actions) observeNamespaceController(e *event) {
	ref := e.ObjectRef
	switch {
	case e.Verb == "get":
		maps.DeleteFunc(a.swept, func(_ string, at time.Time) bool { return time.Since(at) > sweepGap })
		if e.response().Metadata.DeletionTimestamp != "" {
			a.swept[ref.Name] = time.Now()
		}
	case ref.Subresource == "status":
		// The controller updates the status when it has been through every kind, to say
		// what remains. It skips the update if nothing has changed.
		delete(a.swept, ref.Name)
	case ref.Subresource == "finalize":
		delete(a.swept, ref.Name)
		a.addForNamespace(FinalizerRemoved, ref, NamespaceEmpty)
	case e.Verb == "delete":
		a.addForNamespace(Deleted, ref, NamespaceDeleted(ref.Namespace))
	case e.Verb == "deletecollection":
		a.swept[ref.Namespace] = time.Now()
		for _, item := range e.response().Items {
			// On each retry, the controller deletes again whatever a finalizer holds.
			// Record only the first deletion.
			if ref.Name = item.Metadata.Name; item.Metadata.DeletionTimestamp == "" {
				a.addForNamespace(Deleted, ref, NamespaceDeleted(ref.Namespace))
			}
		}
	}
}
