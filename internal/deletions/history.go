package deletions

import (
	"cmp"
	"net/http"
	"regexp"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// serverUID is the form of every UID that an API server hands out.
var serverUID = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// history tracks which objects have been deleted, by anyone, and which names have been used. This
// identifies made-up owners: one that is missing and was never deleted has never existed.
type history struct {
	deleted recent[types.UID, deletion]
	// lastDeleted is the UID of the last deleted object of each name.
	lastDeleted recent[audit.Ref, types.UID]
	// collected holds the objects that the garbage collector deleted, with the owners that they had.
	collected recent[types.UID, kube.Object]
	// created describes the latest create of each name.
	created recent[audit.Ref, creation]
	// asked is when a client last read each object, or listed each kind in a namespace.
	asked recent[audit.Ref, time.Time]
	// statusWritten holds the pods that have been given a status.
	statusWritten recent[audit.Ref, bool]
	// namespaceDeleted is when each namespace's deletion was asked for.
	namespaceDeleted recent[string, time.Time]
	// deleting holds the delete requests that are in progress, by audit id.
	deleting map[string]audit.Ref
	// unseen holds the kinds whose objects may have disappeared without an event that gives
	// their UID.
	unseen sets.Set[schema.GroupResource]
}

type creation struct {
	at           time.Time
	byController bool
}

type deletion struct {
	ref audit.Ref
	at  time.Time
}

func newHistory() *history {
	// The API server removes these by itself.
	unseen := sets.New(schema.GroupResource{Resource: "events"}, schema.GroupResource{Resource: "endpoints"})
	return &history{deleting: map[string]audit.Ref{}, unseen: unseen}
}

func (h *history) observe(e *audit.Event) {
	ref, code := e.ObjectRef, e.ResponseStatus.Code
	if e.Begins() {
		if e.Deletes() {
			h.deleting[e.AuditID] = ref
		}
		return
	}
	delete(h.deleting, e.AuditID)
	switch {
	case e.DryRun, code == http.StatusNotFound, code == http.StatusMethodNotAllowed:
	case ref.Subresource == "eviction":
		h.unseen.Insert(ref.GroupResource())
	case e.Creates():
		h.created.put(ref, creation{at: e.RequestReceivedTimestamp, byController: e.ByController()})
		h.statusWritten.delete(ref)
	case (e.Verb == "get" || e.Verb == "list") && !e.ByControlPlane():
		h.asked.put(ref, e.StageTimestamp)
	case ref.Is("pods") && ref.Subresource == "status" && e.Succeeded():
		ref.Subresource = ""
		h.statusWritten.put(ref, true)
	case e.Verb == "deletecollection" && e.Succeeded():
		for _, item := range e.Response().Items {
			h.noteDeleted(item.Metadata.UID, audit.Ref{APIGroup: ref.APIGroup, Resource: ref.Resource, Namespace: item.Metadata.Namespace, Name: item.Metadata.Name}, e)
		}
	case e.Verb == "delete" && e.Succeeded():
		// The response is either the object or a Status.
		body := e.Response()
		h.noteDeleted(cmp.Or(body.Metadata.UID, body.Details.UID), ref, e)
	case e.Verb == "deletecollection", e.Verb == "delete" && code >= http.StatusInternalServerError:
		h.unseen.Insert(ref.GroupResource()) // It may have failed half way.
	}
}

func (h *history) noteDeleted(uid types.UID, ref audit.Ref, e *audit.Event) {
	if _, known := h.deleted.get(uid); uid == "" {
		h.unseen.Insert(ref.GroupResource())
	} else if !known {
		h.deleted.put(uid, deletion{ref: ref, at: e.RequestReceivedTimestamp})
		h.lastDeleted.put(ref, uid)
	}
	switch {
	case ref.Is(kube.CRDResource):
		h.unseen.Insert(schema.ParseGroupResource(ref.Name))
	case ref.Is("namespaces"):
		h.namespaceDeleted.put(ref.Name, e.RequestReceivedTimestamp)
	}
}

func (h *history) noteCollected(ref audit.Ref, meta audit.Meta) {
	o := kube.Named(kube.Kind{}, ref.Namespace, ref.Name)
	o.UID, o.OwnerReferences = meta.UID, meta.OwnerReferences
	h.collected.put(o.UID, o)
}

// mayHaveBeenDeleted reports whether an owner may have been deleted even though it is not
// in h.deleted.
func (h *history) mayHaveBeenDeleted(owner audit.Ref) bool {
	for _, ref := range h.deleting {
		if ref.Covers(owner) {
			return true
		}
	}
	return h.deleted.hasForgotten || h.unseen.Has(owner.GroupResource())
}

// successor reports whether a client other than a controller has created a new object with
// a deleted object's name, and when.
func (h *history) successor(gone deletion) (at time.Time, exists bool) {
	create, _ := h.created.get(gone.ref)
	return create.at, create.at.After(gone.at) && !create.byController
}

// madeByController reports whether a controller seems to have created an object. No test
// looks up such an object by name.
func (h *history) madeByController(ref audit.Ref) bool {
	create, named := h.created.get(ref)
	// The audit log has no name for a create with generateName, so assume that a controller
	// created any pod whose create is unknown.
	return create.byController || !named && ref.Is("pods")
}
