package interrupt

import (
	"cmp"
	"context"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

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
	children   map[types.UID]child
	// These come from the audit log, and so cover the controllers' work, and other tests' too. collections
	// holds those in which something was created.
	collections sets.Set[audit.Ref]
	deleted     map[types.UID]deletion
	// storage holds the claims and volumes that the control plane has created.
	storage sets.Set[audit.Ref]
}

// An entry is an object that has been written.
type entry struct {
	kube.Object
	// before is nil if the object did not exist when the run first wrote it.
	before *unstructured.Unstructured
	// byTest is set if that was the scenario, and status if the run has ever written the object's status.
	byTest, status bool
}

// A child is an object that the operator has created.
type child struct {
	at     time.Time
	owners []metav1.OwnerReference
}

// A deletion is the request to delete an object.
type deletion struct {
	audit.Ref
	at time.Time
	// held is set if the object did not go at once. owners is empty for the kinds whose deletion returns no object.
	held   bool
	owners []metav1.OwnerReference
}

func newJournal(client *kube.Client, namespace string) *journal {
	j := &journal{
		client: client, namespaces: sets.New[string](), entries: map[audit.Ref]entry{}, names: sets.New[types.NamespacedName](),
		collections: sets.New[audit.Ref](), deleted: map[types.UID]deletion{}, storage: sets.New[audit.Ref](),
		children: map[types.UID]child{},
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
	if e.Creates() && e.ByControlPlane() && (e.ObjectRef.Is("persistentvolumes") || e.ObjectRef.Is("persistentvolumeclaims")) {
		j.storage.Insert(e.ObjectRef)
	}
	if !e.Deletes() {
		return
	}
	ref, body := e.ObjectRef, e.Response()
	body.Metadata.UID = cmp.Or(body.Metadata.UID, body.Details.UID)
	j.noteDeleted(ref, body.Metadata, e.RequestReceivedTimestamp)
	for _, item := range body.Items {
		ref.Name = item.Metadata.Name
		j.noteDeleted(ref, item.Metadata, e.RequestReceivedTimestamp)
	}
}

// noteDeleted keeps the first deletion of an object. The caller must hold the lock.
func (j *journal) noteDeleted(ref audit.Ref, object audit.Meta, at time.Time) {
	if _, known := j.deleted[object.UID]; !known && object.UID != "" {
		j.deleted[object.UID] = deletion{Ref: ref, at: at, held: object.Holds(), owners: object.OwnerReferences}
	}
}

// noteChild notes an object that the operator has just created.
func (j *journal) noteChild(object metav1.ObjectMeta) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.children[object.UID] = child{at: time.Now(), owners: object.OwnerReferences}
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

// noteStorage adds the claims of the run's StatefulSets, and the volumes of its claims. Those have no owner,
// and only their names show what they were made for.
func (j *journal) noteStorage() {
	p := j.page()
	j.mu.Lock()
	storage := j.storage.UnsortedList()
	j.mu.Unlock()
	for _, ref := range storage {
		if _, ours := p.deleted[types.UID(strings.TrimPrefix(ref.Name, "pvc-"))]; ours {
			j.noteCreated(kube.Named(kube.Core("PersistentVolume", false), "", ref.Name), false)
		}
		for _, set := range p.entries {
			ours := set.Kind.Is("statefulsets.apps") && set.before == nil && set.Namespace == ref.Namespace
			if ours && strings.HasSuffix(strings.TrimRight(ref.Name, "0123456789"), "-"+set.Name+"-") {
				j.noteCreated(kube.Named(kube.Core("PersistentVolumeClaim", true), ref.Namespace, ref.Name), false)
			}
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
	deleted     map[types.UID]deletion
}

func (j *journal) page() page {
	j.mu.Lock()
	defer j.mu.Unlock()
	p := page{namespaces: j.namespaces.Clone(), entries: maps.Clone(j.entries), deleted: maps.Clone(j.deleted)}
	p.collections = slices.DeleteFunc(j.collections.UnsortedList(), func(ref audit.Ref) bool { return !p.namespaces.Has(ref.Namespace) })
	maps.DeleteFunc(p.deleted, func(_ types.UID, d deletion) bool {
		_, written := p.entries[d.Ref]
		return !written && !p.namespaces.Has(d.Namespace)
	})
	return p
}

// belated returns the children that were made for owners that had gone, and have been collected, with what was
// made for those in turn. Every operator that has a cache makes one now and then: when an owner is deleted, it may
// hear first that the child has gone. That does no harm, and no operator can prevent it.
func (j *journal) belated() sets.Set[types.UID] {
	j.mu.Lock()
	defer j.mu.Unlock()
	found := sets.New[types.UID]()
	for before := -1; found.Len() > before; {
		before = found.Len()
		for uid, d := range j.deleted {
			c, byOperator := j.children[uid]
			owners := slices.Concat(c.owners, d.owners)
			sound := slices.ContainsFunc(owners, func(owner metav1.OwnerReference) bool {
				end, deleted := j.deleted[owner.UID]
				return !found.Has(owner.UID) && (!byOperator || !deleted || end.held || end.at.After(c.at))
			})
			if len(owners) > 0 && !sound {
				found.Insert(uid)
			}
		}
	}
	return found
}
