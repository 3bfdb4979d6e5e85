package audit

import (
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
)

// written is where objects may have been created or changed, by anyone. A request counts
// from its beginning, whatever comes of it. The times are those at which the events were read.
type written struct {
	kinds map[schema.GroupResource]*kindWritten
	// fromEmpty is set if the log began with an empty etcd, so that it has had the creation of every object.
	fromEmpty bool
	// lastWork is in Unix nanoseconds. It is read without the Log's lock, which a search for an owner may hold.
	lastWork atomic.Int64
}

type kindWritten struct {
	namespaces sets.Set[string]
	// defined is when its CRD was last created.
	last, defined time.Time
}

func (w *written) of(resource schema.GroupResource) *kindWritten {
	if w.kinds[resource] == nil {
		w.kinds[resource] = &kindWritten{namespaces: sets.New[string]()}
	}
	return w.kinds[resource]
}

func (w *written) observe(e *event) {
	ref, now := e.ObjectRef, time.Now()
	definesKind := ref.Resource == "customresourcedefinitions"
	if (e.writes() || e.deletes()) && !e.byControlPlane() && !definesKind {
		w.lastWork.Store(now.UnixNano())
	}
	if !e.writes() {
		return
	}
	kind := w.of(ref.groupResource())
	kind.last = now
	kind.namespaces.Insert(ref.Namespace)
	if e.creates() && definesKind {
		w.of(schema.ParseGroupResource(ref.Name)).defined = now
	} else if e.creates() && ref == (objectRef{Resource: "namespaces", Name: metav1.NamespaceDefault}) {
		w.fromEmpty = true
	}
}

// writtenWhere returns the kinds that keep accepts.
func (l *Log) writtenWhere(keep func(*kindWritten) bool) (kinds sets.Set[schema.GroupResource], complete bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.sync()
	kinds = sets.New[schema.GroupResource]()
	for resource, kind := range l.written.kinds {
		if keep(kind) {
			kinds.Insert(resource)
		}
	}
	return kinds, err == nil && !l.lost && l.written.fromEmpty
}

// WrittenIn returns the kinds that have ever been written in a namespace. If complete is
// set, and Check has just passed, the API server stores no object of another kind there.
func (l *Log) WrittenIn(namespace string) (kinds sets.Set[schema.GroupResource], complete bool) {
	return l.writtenWhere(func(kind *kindWritten) bool { return kind.namespaces.Has(namespace) })
}

// WrittenSince is WrittenIn for the writes in the whole cluster since a time.
func (l *Log) WrittenSince(since time.Time) (kinds sets.Set[schema.GroupResource], complete bool) {
	return l.writtenWhere(func(kind *kindWritten) bool { return !kind.last.Before(since) })
}

// InUse returns the kinds that have been written since their CRD was created.
func (l *Log) InUse() sets.Set[schema.GroupResource] {
	kinds, _ := l.writtenWhere(func(kind *kindWritten) bool { return kind.last.After(kind.defined) })
	return kinds
}

// LastWork returns when a client last wrote or deleted something other than a CRD, as far as the log has been read.
func (l *Log) LastWork() time.Time { return time.Unix(0, l.written.lastWork.Load()) }
