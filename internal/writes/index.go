// Package writes tells, from the audit log, which objects have been written. That spares listing
// every kind. Where the log cannot tell, the [Index] says so.
package writes

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// keptNames limits how many names are remembered for each kind in each namespace.
	keptNames = 32
	// keptNamespaces limits the namespaces that are remembered. Only those that tests have
	// finalized by hand pile up, because objects may have been left in them.
	keptNamespaces = 5000
	// lateLanding allows for a write that reaches etcd after its request has timed out.
	lateLanding = 2 * time.Second
)

// An Index tracks the objects that anyone has created, changed or deleted. Its times are when the
// events were read, not when the requests were made.
type Index struct {
	log *audit.Log

	mu sync.Mutex
	// namespaces has the cluster-scoped objects under "".
	namespaces map[string]*namespaceWritten
	// completeSince is the time from which no write is missing. It is zero if the log began with an
	// empty etcd, and so includes the creation of every object.
	completeSince time.Time
	broken        bool
	// mutatingPolicies is set once a MutatingAdmissionPolicy has been written. Unlike a
	// webhook, such a policy leaves no trace in the event of a request that it changes.
	mutatingPolicies bool

	progress progress
	garbage  garbage
}

type namespaceWritten struct {
	kinds map[schema.GroupResource]*namesWritten
	// lateCreate is set if an object was created while the namespace was terminating. Whoever
	// emptied the namespace may have missed that object.
	terminating, lateCreate bool
}

type namesWritten struct {
	names map[string]time.Time
	// unnamed is the time of the last write that is not in names.
	unnamed time.Time
}

// NewIndex returns an Index that observes log from now on.
func NewIndex(log *audit.Log) *Index {
	x := &Index{log: log, namespaces: map[string]*namespaceWritten{}, completeSince: time.Now(), progress: newProgress(), garbage: newGarbage()}
	log.Subscribe(x)
	return x
}

// Blind reports whether there is no audit log at all.
func (x *Index) Blind() bool { return x.log.Off() != nil }

// Works reports whether the audit log works now. Ask before relying on the absence of a write.
func (x *Index) Works(ctx context.Context, server audit.Pinger) bool {
	return x.log.Check(ctx, server) == nil
}

// current brings the Index up to date, and locks it.
func (x *Index) current() (unlock func()) {
	x.log.Sync()
	x.mu.Lock()
	return x.mu.Unlock
}

// Break implements audit.Observer.
func (x *Index) Break(lost error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.startAfresh()
	x.progress.forget(lost)
	if lost != nil {
		x.garbage.likely = time.Now()
	}
}

func (x *Index) startAfresh() {
	clear(x.namespaces)
	x.completeSince, x.broken = time.Now(), true
}

// Observe implements audit.Observer.
func (x *Index) Observe(e *audit.Event) {
	x.mu.Lock()
	defer x.mu.Unlock()
	now := time.Now()
	x.progress.observe(e, now)
	x.garbage.observe(e, now)
	// The namespace controller deletes every kind in turn, whether or not it has objects.
	if e.Begins() || e.DryRun || !e.Writes() && !e.Deletes() || e.Deletes() && e.ByNamespaceController() {
		return
	}
	ref, code := e.ObjectRef, e.ResponseStatus.Code
	switch {
	case code >= http.StatusInternalServerError:
		x.note(ref, "", now.Add(lateLanding))
	case e.Verb == "deletecollection":
		x.note(ref, "", now) // Even one that was refused may have got half way.
	case !e.Succeeded():
	case e.Verb == "create" && ref.Subresource == "" && (x.mutatingPolicies || mutated(e)):
		// The event has the name that was asked for, which admission may have changed.
		x.note(ref, "", now)
	default:
		x.note(ref, ref.Name, now)
	}
	if e.Succeeded() {
		x.observeConsequences(e, now)
	}
	if len(x.namespaces) > keptNamespaces {
		x.startAfresh()
	}
}

func (x *Index) observeConsequences(e *audit.Event, now time.Time) {
	ref := e.ObjectRef
	if in := x.namespaces[ref.Namespace]; in != nil && in.terminating && e.Creates() {
		in.lateCreate = true
	}
	switch {
	case ref.Is("namespaces"):
		x.observeNamespace(e)
	case ref.Is("mutatingadmissionpolicies.admissionregistration.k8s.io"):
		x.mutatingPolicies = true
	case ref.Is(kube.CRDResource) && e.Writes():
		// A write to a CRD may make the API server serve objects that were stored earlier.
		defined := schema.ParseGroupResource(ref.Name)
		for namespace, in := range x.namespaces {
			if in.kinds[defined] != nil || namespace == "" && !x.completeSince.IsZero() {
				x.note(audit.Ref{APIGroup: defined.Group, Resource: defined.Resource, Namespace: namespace}, "", now)
			}
		}
	}
}

func (x *Index) observeNamespace(e *audit.Event) {
	name := e.ObjectRef.Name
	if e.Creates() && name == metav1.NamespaceDefault && !x.broken {
		x.completeSince = time.Time{}
	}
	in := x.namespaces[name]
	switch {
	case name == "":
	case e.Deletes():
		x.namespace(name).terminating = true
	case in == nil:
	case e.Creates():
		in.terminating = false
	// The control plane finalizes a namespace only once it has found it empty.
	case e.ObjectRef.Subresource == "finalize" && (len(in.kinds) == 0 || e.ByControlPlane() && !in.lateCreate):
		delete(x.namespaces, name)
	}
}

func (x *Index) namespace(name string) *namespaceWritten {
	if x.namespaces[name] == nil {
		x.namespaces[name] = &namespaceWritten{kinds: map[schema.GroupResource]*namesWritten{}}
	}
	return x.namespaces[name]
}

// note records a write to an object of ref's kind. name is "" if it is unknown, as with generateName.
func (x *Index) note(ref audit.Ref, name string, at time.Time) {
	in := x.namespace(ref.Namespace)
	of := in.kinds[ref.GroupResource()]
	if of == nil {
		of = &namesWritten{names: map[string]time.Time{}}
		in.kinds[ref.GroupResource()] = of
	}
	if _, known := of.names[name]; name != "" && !known && len(of.names) == keptNames {
		of.forgetOldest()
	}
	if name != "" {
		of.names[name] = at
	} else if at.After(of.unnamed) {
		of.unnamed = at
	}
}

// forgetOldest makes room for a name. The older half are no longer known by name, so a suite that
// keeps using new names pays for a list only if a single test uses many.
func (n *namesWritten) forgetOldest() {
	times := slices.SortedFunc(maps.Values(n.names), time.Time.Compare)
	median := times[len(times)/2]
	maps.DeleteFunc(n.names, func(_ string, at time.Time) bool { return !at.After(median) })
	if median.After(n.unnamed) {
		n.unnamed = median
	}
}

// mutated reports whether an admission webhook changed the object.
func mutated(e *audit.Event) bool {
	for key, value := range e.Annotations {
		if strings.HasPrefix(key, "mutation.webhook.admission.k8s.io/") && strings.Contains(value, `"mutated":true`) {
			return true
		}
	}
	return false
}

// Written lists the objects of one kind that may have been created, changed or deleted.
type Written struct {
	Names []types.NamespacedName
	// Others is set if there may be more, whose names are unknown.
	Others bool
}

// Since returns what has been written since a time, in one namespace or, if namespace is "", in the
// whole cluster. If complete is true and the Index Works, the result covers every finished write to
// the API server's own storage, other than what went with a namespace or a CRD.
func (x *Index) Since(since time.Time, namespace string) (kinds map[schema.GroupResource]Written, complete bool) {
	defer x.current()()
	kinds = map[schema.GroupResource]Written{}
	if namespace != "" {
		x.addWritten(kinds, namespace, since)
	} else {
		for each := range x.namespaces {
			x.addWritten(kinds, each, since)
		}
	}
	return kinds, !since.Before(x.completeSince)
}

func (x *Index) addWritten(kinds map[schema.GroupResource]Written, namespace string, since time.Time) {
	in := x.namespaces[namespace]
	if in == nil {
		return
	}
	for resource, of := range in.kinds {
		found := kinds[resource]
		found.Others = found.Others || !of.unnamed.IsZero() && !of.unnamed.Before(since)
		for name, at := range of.names {
			if !at.Before(since) {
				found.Names = append(found.Names, types.NamespacedName{Namespace: namespace, Name: name})
			}
		}
		if found.Others || len(found.Names) > 0 {
			kinds[resource] = found
		}
	}
}

// ClusterScopedSince reports whether an object of a cluster-scoped kind may have been written since a time.
func (x *Index) ClusterScopedSince(resource schema.GroupResource, since time.Time) bool {
	defer x.current()()
	kinds := map[schema.GroupResource]Written{}
	x.addWritten(kinds, "", since)
	_, written := kinds[resource]
	return written || since.Before(x.completeSince)
}
