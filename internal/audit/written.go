package audit

import (
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// keptNames limits how many names are remembered for each kind in each namespace.
	keptNames = 32
	// lateLanding allows for a write that reaches etcd after its request has timed out.
	lateLanding = 2 * time.Second
)

// written tracks the objects that anyone has created or changed. Its times are when the
// events were read, not when the requests were made.
type written struct {
	kinds map[schema.GroupResource]*kindWritten
	// fromEmpty is set if the log began with an empty etcd, and so includes the creation of
	// every object.
	fromEmpty bool
	// mutatingPolicies is set once a MutatingAdmissionPolicy has been written. Unlike a
	// webhook, such a policy leaves no trace in the event of a request that it changes.
	mutatingPolicies bool
	// These are Unix times in nanoseconds. They are atomic so that LastGarbage need not
	// wait for the Log's lock, which a search for an owner may be holding.
	lastCreate, lastChange atomic.Int64
}

type kindWritten struct {
	namespaces map[string]*namesWritten
	// inUse is set if a write to the kind has begun since its CRD was last created.
	inUse bool
}

type namesWritten struct {
	names map[string]time.Time
	// unnamed is the time of the last write that is not in names.
	unnamed time.Time
}

func (w *written) of(resource schema.GroupResource) *kindWritten {
	if w.kinds[resource] == nil {
		w.kinds[resource] = &kindWritten{namespaces: map[string]*namesWritten{}}
	}
	return w.kinds[resource]
}

func (w *written) observe(e *event) {
	ref, code, now := e.ObjectRef, e.ResponseStatus.Code, time.Now()
	if w.noteGarbage(e, now); !e.writes() {
		return
	}
	kind := w.of(ref.groupResource())
	kind.inUse = true
	switch {
	case e.Stage == stageReceived, code >= http.StatusBadRequest && code <= http.StatusUnavailableForLegalReasons:
		return
	case !e.succeeded():
		kind.note(ref.Namespace, "", now.Add(lateLanding))
	case e.Verb == "create" && ref.Subresource == "" && (w.mutatingPolicies || e.mutated()):
		// The event has the name that was asked for, which admission may have changed.
		kind.note(ref.Namespace, "", now)
	default:
		kind.note(ref.Namespace, ref.Name, now)
	}
	w.mutatingPolicies = w.mutatingPolicies || ref.is("mutatingadmissionpolicies.admissionregistration.k8s.io")
	w.fromEmpty = w.fromEmpty || e.creates() && ref == objectRef{Resource: "namespaces", Name: metav1.NamespaceDefault}
	if ref.is(kube.CRDResource) {
		// A write to a CRD may make the API server serve objects that were stored earlier.
		defined := w.of(schema.ParseGroupResource(ref.Name))
		for namespace := range defined.namespaces {
			defined.note(namespace, "", now)
		}
		defined.inUse = defined.inUse && !e.creates()
	}
}

// noteGarbage updates the times that LastGarbage returns.
func (w *written) noteGarbage(e *event, now time.Time) {
	switch ref := e.ObjectRef; {
	case e.Stage == stageReceived, !e.succeeded(), e.DryRun, ref.Subresource == "status":
	case ref.is(kube.CRDResource):
		if e.deletes() && len(w.of(schema.ParseGroupResource(ref.Name)).namespaces) > 0 {
			w.lastChange.Store(now.UnixNano())
		}
	case e.creates() && !e.byControlPlane():
		w.lastCreate.Store(now.UnixNano())
	case e.deletes(), e.writes() && e.Verb != "create" && !e.byControlPlane():
		w.lastChange.Store(now.UnixNano())
	}
}

// note records a write to an object. name is "" if it is unknown, as with generateName.
func (k *kindWritten) note(namespace, name string, at time.Time) {
	in := k.namespaces[namespace]
	if in == nil {
		in = &namesWritten{names: map[string]time.Time{}}
		k.namespaces[namespace] = in
	}
	if _, known := in.names[name]; name != "" && (known || len(in.names) < keptNames) {
		in.names[name] = at
		return
	}
	if clear(in.names); at.After(in.unnamed) {
		in.unnamed = at
	}
}

// mutated reports whether an admission webhook changed the object.
func (e *event) mutated() bool {
	for key, value := range e.Annotations {
		if strings.HasPrefix(key, "mutation.webhook.admission.k8s.io/") && strings.Contains(value, `"mutated":true`) {
			return true
		}
	}
	return false
}

// Written lists the objects of one kind that may have been created or changed.
type Written struct {
	Names []types.NamespacedName
	// Others is set if there may be more, whose names are unknown.
	Others bool
}

// WrittenSince returns what has been written since a time, in one namespace or, if
// namespace is "", in the whole cluster. If complete is true and Check has just succeeded,
// the result covers every finished write to the API server's own storage.
func (l *Log) WrittenSince(since time.Time, namespace string) (kinds map[schema.GroupResource]Written, complete bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.sync()
	kinds = map[schema.GroupResource]Written{}
	for resource, kind := range l.written.kinds {
		var found Written
		if namespace == "" {
			for each, in := range kind.namespaces {
				found.add(in, each, since)
			}
		} else if in := kind.namespaces[namespace]; in != nil {
			found.add(in, namespace, since)
		}
		if found.some() {
			kinds[resource] = found
		}
	}
	return kinds, err == nil && !l.lost && l.written.fromEmpty
}

func (w *Written) some() bool { return w.Others || len(w.Names) > 0 }

func (w *Written) add(in *namesWritten, namespace string, since time.Time) {
	w.Others = w.Others || !in.unnamed.IsZero() && !in.unnamed.Before(since)
	for name, at := range in.names {
		if !at.Before(since) {
			w.Names = append(w.Names, types.NamespacedName{Namespace: namespace, Name: name})
		}
	}
}

// ClusterWideWrittenSince reports whether an object of a cluster-scoped kind has been
// written since a time.
func (l *Log) ClusterWideWrittenSince(resource schema.GroupResource, since time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	var found Written
	// Look in every namespace, because an event has the namespace from the request's body
	// even if the API server then drops it.
	for _, in := range l.written.of(resource).namespaces {
		found.add(in, "", since)
	}
	return found.some()
}

// InUse returns the kinds to which a write has begun since their CRD was created.
func (l *Log) InUse() sets.Set[schema.GroupResource] {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Check reports a broken log.
	kinds := sets.New[schema.GroupResource]()
	for resource, kind := range l.written.kinds {
		if kind.inUse {
			kinds.Insert(resource)
		}
	}
	return kinds
}

// LastGarbage returns when the garbage collector may last have been given work, according to the
// events read so far. likely is the time of the last delete or update. possible is the time of the
// last create, which gives it work only if the new object's owner is missing.
func (l *Log) LastGarbage() (likely, possible time.Time) {
	return time.Unix(0, l.written.lastChange.Load()), time.Unix(0, l.written.lastCreate.Load())
}
