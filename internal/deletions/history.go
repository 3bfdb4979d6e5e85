package deletions

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/recent"
)

// serverUID is the form of every UID that an API server hands out.
var serverUID = regexp.MustCompile(`^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`)

// history tracks which objects have been deleted, by anyone, and which names have been used. This
// identifies made-up owners: one that is missing and was never deleted has never existed.
type history struct {
	deleted recent.Map[types.UID, deletion]
	// lastDeleted is the UID of the last deleted object of each name.
	lastDeleted recent.Map[audit.Ref, types.UID]
	// collected holds the objects that the garbage collector deleted, with the owners that they had.
	collected recent.Map[types.UID, kube.Object]
	// created describes the latest create of each name. One with generateName goes under its kind,
	// because the audit log has no name for it.
	created recent.Map[audit.Ref, creation]
	// testCreated is when a request that is marked as a test's last created something in each namespace.
	testCreated recent.Map[string, time.Time]
	// goroutine is that of the last request that was marked as a test's.
	goroutine string
	// statusWritten holds the pods and workloads that have been given a status.
	statusWritten recent.Map[audit.Ref, bool]
	// namespaceDeleted is when each namespace's deletion was asked for.
	namespaceDeleted recent.Map[string, time.Time]
	// deleting holds the delete requests that are in progress, by audit id.
	deleting map[string]audit.Ref
	// unseen holds the kinds whose objects may have disappeared without an event that gives
	// their UID.
	unseen sets.Set[schema.GroupResource]
}

type creation struct {
	at                   time.Time
	byController, byTest bool
	// marked is set if it is sure to be a test's.
	marked bool
}

type deletion struct {
	ref audit.Ref
	at  time.Time
	// goroutine is that of the test that asked for the deletion, or that had last used the cluster.
	goroutine string
}

func newHistory() *history {
	// The API server removes these by itself.
	unseen := sets.New(schema.GroupResource{Resource: "events"}, schema.GroupResource{Resource: "endpoints"})
	return &history{deleting: map[string]audit.Ref{}, unseen: unseen}
}

func (h *history) observe(e *audit.Event) {
	ref, code := e.ObjectRef, e.ResponseStatus.Code
	h.goroutine = cmp.Or(e.Test().Goroutine, h.goroutine)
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
		h.noteCreated(e)
	case ref.Subresource == "status" && e.Changes() && needsKubelet(ref):
		h.statusWritten.Put(ref.Whole(), true)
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

// needsKubelet reports whether objects of a kind never become ready without a kubelet.
func needsKubelet(ref audit.Ref) bool {
	return slices.ContainsFunc([]string{"pods", "deployments.apps", "statefulsets.apps", "daemonsets.apps", "jobs.batch"}, ref.Is)
}

func (h *history) noteCreated(e *audit.Event) {
	ref, marked := e.ObjectRef, e.Test().Goroutine != ""
	h.created.Put(ref, creation{at: e.RequestReceivedTimestamp, byController: e.ByController(), byTest: e.ByTest(), marked: marked})
	h.statusWritten.Delete(ref)
	if marked {
		h.testCreated.Put(ref.Namespace, e.RequestReceivedTimestamp)
	}
	if ref.Is("namespaces") {
		h.namespaceDeleted.Delete(ref.Name)
	}
}

func (h *history) noteDeleted(uid types.UID, ref audit.Ref, e *audit.Event) {
	if _, known := h.deleted.Get(uid); uid == "" {
		h.unseen.Insert(ref.GroupResource())
	} else if !known {
		h.deleted.Put(uid, deletion{ref: ref, at: e.RequestReceivedTimestamp, goroutine: h.goroutine})
		h.lastDeleted.Put(ref, uid)
	}
	switch {
	case ref.Is(kube.CRDResource):
		h.unseen.Insert(schema.ParseGroupResource(ref.Name))
	case ref.Is("namespaces"):
		h.namespaceDeleted.Put(ref.Name, e.RequestReceivedTimestamp)
	}
}

func (h *history) noteCollected(ref audit.Ref, meta audit.Meta) {
	o := kube.Named(kube.Kind{}, ref.Namespace, ref.Name)
	o.UID, o.OwnerReferences = meta.UID, meta.OwnerReferences
	h.collected.Put(o.UID, o)
}

// mayHaveBeenDeleted reports whether an owner may have been deleted even though it is not
// in h.deleted.
func (h *history) mayHaveBeenDeleted(owner audit.Ref) bool {
	for _, ref := range h.deleting {
		if ref.Covers(owner) {
			return true
		}
	}
	return h.deleted.HasForgotten() || h.unseen.Has(owner.GroupResource())
}

// successor returns the creation of a new object with a deleted object's name, if a test may have made one.
func (h *history) successor(gone deletion) (creation, bool) {
	create, _ := h.created.Get(gone.ref)
	return create, create.at.After(gone.at) && create.byTest
}

// madeByController reports whether a controller seems to have created an object. No test
// looks up such an object by name.
func (h *history) madeByController(ref audit.Ref) bool {
	create, named := h.created.Get(ref)
	if !named {
		create, _ = h.created.Get(ref.Collection())
	}
	return create.byController
}
