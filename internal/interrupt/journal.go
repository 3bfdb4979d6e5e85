package interrupt

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A journal knows which objects are a run's: all that is in the namespaces that the run has created,
// and whatever the scenario or the operator has written elsewhere.
type journal struct {
	client *kube.Client

	mu         sync.Mutex
	namespaces sets.Set[string]
	entries    map[audit.Ref]entry
	names      sets.Set[types.NamespacedName]
	// These come from the audit log, and so cover the controllers' work, and other tests' too. collections
	// holds those in which something was created.
	collections sets.Set[audit.Ref]
	deleted     map[types.UID]audit.Ref
	volumes     sets.Set[string]
}

// An entry is an object that has been written.
type entry struct {
	kube.Object
	// before is nil if the object did not exist when the run first wrote it.
	before *unstructured.Unstructured
	// byTest is set if that was the scenario, and status if the run has ever written the object's status.
	byTest, status bool
}

func newJournal(client *kube.Client, namespace string) *journal {
	j := &journal{
		client: client, namespaces: sets.New[string](), entries: map[audit.Ref]entry{}, names: sets.New[types.NamespacedName](),
		collections: sets.New[audit.Ref](), deleted: map[types.UID]audit.Ref{}, volumes: sets.New[string](),
	}
	j.noteCreated(kube.Named(kube.NamespaceKind(), "", namespace), false)
	return j
}

func (j *journal) observe(e *audit.Event) {
	if !e.Changes() || e.ObjectRef.Chatter() {
		return
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	if e.Creates() {
		j.collections.Insert(e.ObjectRef.Collection())
	}
	if e.Creates() && e.ObjectRef.Is("persistentvolumes") {
		j.volumes.Insert(e.ObjectRef.Name)
	}
	if !e.Deletes() {
		return
	}
	ref, body := e.ObjectRef, e.Response()
	if uid := cmp.Or(body.Metadata.UID, body.Details.UID); uid != "" {
		j.deleted[uid] = ref
	}
	for _, item := range body.Items {
		ref.Name = item.Metadata.Name
		j.deleted[item.Metadata.UID] = ref
	}
}

// read returns an object, or nil if there is none.
func (j *journal) read(ctx context.Context, object kube.Object) (*unstructured.Unstructured, error) {
	found, err := j.client.Whole(object).Get(ctx, object.Name, metav1.GetOptions{})
	if err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return found, nil
}

// note must be called before an object is written. It returns the object as it is now, or nil.
func (j *journal) note(ctx context.Context, object kube.Object, subresource string, byTest bool) (*unstructured.Unstructured, error) {
	now, err := j.read(ctx, object)
	if err == nil {
		j.add(entry{Object: object, before: now, byTest: byTest, status: subresource == "status"})
	}
	return now, err
}

// noteAll is like note for the deletion of a collection.
func (j *journal) noteAll(ctx context.Context, collection kube.Object, query url.Values, byTest bool) []unstructured.Unstructured {
	list, err := j.client.Whole(collection).List(ctx, metav1.ListOptions{LabelSelector: query.Get("labelSelector"), FieldSelector: query.Get("fieldSelector")})
	if err != nil {
		return nil
	}
	for _, item := range list.Items {
		j.add(entry{Object: kube.Named(collection.Kind, item.GetNamespace(), item.GetName()), before: &item, byTest: byTest})
	}
	return list.Items
}

// noteCreated is for an object whose name was not known beforehand. It may have been written again already.
func (j *journal) noteCreated(object kube.Object, byTest bool) {
	j.mu.Lock()
	delete(j.entries, audit.RefOf(object))
	j.mu.Unlock()
	j.add(entry{Object: object, byTest: byTest})
}

// noteVolumes adds those that have been provisioned for the run's claims, which are named after their UIDs.
func (j *journal) noteVolumes(claims sets.Set[types.UID]) {
	j.mu.Lock()
	provisioned := j.volumes.UnsortedList()
	j.mu.Unlock()
	for _, name := range provisioned {
		if claims.Has(types.UID(strings.TrimPrefix(name, "pvc-"))) {
			j.noteCreated(kube.Named(kube.Core("PersistentVolume", false), "", name), false)
		}
	}
}

func (j *journal) add(e entry) {
	j.mu.Lock()
	defer j.mu.Unlock()
	ref := audit.RefOf(e.Object)
	if first, known := j.entries[ref]; known {
		first.status = first.status || e.status
		e = first
	}
	if j.namespaces.Has(e.Namespace) {
		e.before = nil
	}
	j.entries[ref] = e
	j.names.Insert(types.NamespacedName{Namespace: e.Namespace, Name: e.Name})
	if e.Kind.Is("namespaces") && e.before == nil {
		j.namespaces.Insert(e.Name)
	}
}

// inOwnNamespace reports whether an object is in one of the run's namespaces, or is named after one.
func (j *journal) inOwnNamespace(name types.NamespacedName) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.namespaces.Has(scope.Home(name.Namespace, name.Name))
}

// concerns reports whether an object of some kind with a name is the run's.
func (j *journal) concerns(name types.NamespacedName) bool {
	if j.inOwnNamespace(name) {
		return true
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.names.Has(name)
}

// A page is what a journal holds at one moment, about the run alone.
type page struct {
	namespaces  sets.Set[string]
	entries     map[audit.Ref]entry
	collections []audit.Ref
	deleted     map[types.UID]audit.Ref
}

func (j *journal) page() page {
	j.mu.Lock()
	defer j.mu.Unlock()
	p := page{namespaces: j.namespaces.Clone(), entries: maps.Clone(j.entries), deleted: maps.Clone(j.deleted)}
	p.collections = slices.DeleteFunc(j.collections.UnsortedList(), func(ref audit.Ref) bool { return !p.namespaces.Has(ref.Namespace) })
	maps.DeleteFunc(p.deleted, func(_ types.UID, ref audit.Ref) bool {
		_, written := p.entries[ref]
		return !written && !p.namespaces.Has(ref.Namespace)
	})
	return p
}
