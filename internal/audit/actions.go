package audit

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// sweepGap is longer than any pause between the namespace controller's
// requests in one pass.
const sweepGap = 2 * time.Second

// actions turns the controllers' requests into a Record.
type actions struct {
	record *Record
	// read is what the collector last saw of each object.
	read recent[objectRef, objectMeta]
	// foreground holds the UIDs of owners that it saw waiting for their dependents.
	foreground recent[string, bool]
	// swept is when the namespace controller was last at work in each namespace.
	swept map[string]time.Time
}

func newActions(record *Record) actions {
	return actions{record: record, swept: map[string]time.Time{}}
}

func (a *actions) observe(e *event) {
	if e.ResponseStatus.Code >= http.StatusMultipleChoices {
		return
	}
	if e.ObjectRef.Resource == "namespaces" {
		e.ObjectRef.Namespace = ""
	}
	switch {
	case e.User.Username == kube.CollectorUser && e.ObjectRef.Resource != "":
		a.observeCollector(e)
	case e.User.Username == kube.NamespaceUser, e.User.Username == kube.ManagerUser && strings.HasSuffix(e.UserAgent, "/namespace-controller"):
		a.observeNamespaceController(e)
	}
}

func (a *actions) add(actor, verb string, ref objectRef, reason string) {
	resource := schema.GroupResource{Group: ref.APIGroup, Resource: ref.Resource}
	a.record.Add(Action{Actor: actor, Verb: verb, Resource: resource, Namespace: ref.Namespace, Name: ref.Name, Reason: reason})
}

func (a *actions) observeCollector(e *event) {
	const actor = "garbage collector"
	ref := e.ObjectRef
	before, _ := a.read.get(ref)
	switch e.Verb {
	case "get":
		meta := decodeBody(e.ResponseObject).Metadata
		a.read.put(ref, meta)
		if meta.DeletionTimestamp != "" && slices.Contains(meta.Finalizers, metav1.FinalizerDeleteDependents) {
			a.foreground.put(meta.UID, true)
		}
	case "delete":
		a.add(actor, Deleted, ref, a.describe(before.OwnerReferences))
	case "patch":
		after := decodeBody(e.ResponseObject).Metadata
		a.read.put(ref, after)
		patch := string(e.RequestObject)
		switch {
		case strings.Contains(patch, `"finalizers"`):
			kept := decodeBody(e.RequestObject).Metadata.Finalizers
			reason := fmt.Sprintf("%q: no blocking dependent is left", metav1.FinalizerDeleteDependents)
			if slices.Contains(before.Finalizers, metav1.FinalizerOrphanDependents) && !slices.Contains(kept, metav1.FinalizerOrphanDependents) {
				reason = fmt.Sprintf("%q: the dependents of UID %s are orphaned", metav1.FinalizerOrphanDependents, after.UID)
			}
			a.add(actor, FinalizerRemoved, ref, reason)
		case strings.Contains(patch, `"ownerReferences"`):
			if reason := a.whyReleased(e, before, after); reason != "" {
				a.add(actor, OwnerRemoved, ref, reason)
			}
		}
	}
}

// whyReleased returns "" for a patch that only made references non-blocking.
func (a *actions) whyReleased(e *event, before, after objectMeta) string {
	removed := slices.DeleteFunc(slices.Clone(before.OwnerReferences), func(old metav1.OwnerReference) bool {
		return slices.ContainsFunc(after.OwnerReferences, func(kept metav1.OwnerReference) bool { return kept.UID == old.UID })
	})
	// The collector orphans an object without reading it. Only the strategic
	// patch of a built-in kind then names the owner.
	patched := decodeBody(e.RequestObject).Metadata.OwnerReferences
	switch {
	case before.UID == after.UID && len(removed) > 0 && len(after.OwnerReferences) > 0:
		return a.describe(removed) + ", and another owner remains"
	case len(patched) > 0 && strings.Contains(string(e.RequestObject), `"$patch"`):
		return fmt.Sprintf("owner with UID %s was deleted with the orphan policy", printable.Name(string(patched[0].UID)))
	case before.UID == after.UID && len(removed) == 0:
		return ""
	default:
		return "its owner was deleted with the orphan policy"
	}
}

func (a *actions) describe(owners []metav1.OwnerReference) string {
	var reasons []string
	for _, owner := range owners {
		state := "does not exist"
		if _, waiting := a.foreground.get(string(owner.UID)); waiting {
			state = "is being deleted in the foreground"
		}
		reasons = append(reasons, fmt.Sprintf("owner %s (UID %s) %s", kube.OwnerName(owner), printable.Name(string(owner.UID)), state))
	}
	if len(reasons) == 0 {
		return "none of its owners remains"
	}
	return strings.Join(reasons, "; ")
}

func (a *actions) observeNamespaceController(e *event) {
	const actor = "namespace controller"
	ref := e.ObjectRef
	switch {
	case e.Verb == "get":
		maps.DeleteFunc(a.swept, func(_ string, at time.Time) bool { return time.Since(at) > sweepGap })
		if decodeBody(e.ResponseObject).Metadata.DeletionTimestamp != "" {
			a.swept[ref.Name] = time.Now()
		}
	case ref.Subresource == "status":
		// It reports what remains at the end of a pass, unless that has not changed.
		delete(a.swept, ref.Name)
	case ref.Subresource == "finalize":
		delete(a.swept, ref.Name)
		a.add(actor, FinalizerRemoved, ref, NamespaceEmpty)
	case e.Verb == "delete":
		a.add(actor, Deleted, ref, NamespaceDeleted(ref.Namespace))
	case e.Verb == "deletecollection":
		a.swept[ref.Namespace] = time.Now()
		for _, item := range decodeBody(e.ResponseObject).Items {
			// Each pass deletes again whatever a finalizer holds.
			if ref.Name = item.Metadata.Name; item.Metadata.DeletionTimestamp == "" {
				a.add(actor, Deleted, ref, NamespaceDeleted(ref.Namespace))
			}
		}
	}
}
