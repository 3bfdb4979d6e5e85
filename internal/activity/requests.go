package activity

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// memory is how long a request is remembered. It is the API server's limit on one, and longer than
// any timer that is waited for.
const memory = time.Minute

// requests holds what the audit log has shown lately.
type requests struct {
	mu sync.Mutex
	// unfinished holds the writes, and the controllers' reads, that have begun, by audit id.
	unfinished map[string]request
	changes    map[place]*change
	failures   map[attempt]failure
	// served is when the controllers last began or ended a request in each home.
	served map[string]time.Time
	// written holds the kinds that have ever been written. The others need not be listed.
	written sets.Set[schema.GroupResource]
	// deleted holds the namespaces that may be terminating.
	deleted map[string]*deletion
	// broken is when the log last had a gap, in which anything may have changed.
	broken, tidied time.Time
}

type request struct {
	user, verb   string
	ref          audit.Ref
	at           time.Time
	byController bool
}

func requestOf(e *audit.Event) request {
	r := request{user: e.User.Username, verb: e.Verb, ref: e.ObjectRef, at: e.StageTimestamp, byController: e.ByController()}
	if r.byController {
		r.user = e.Controller()
	}
	return r
}

func (r request) home() string { return scope.Home(r.ref.Namespace, r.ref.Name) }

// isTo reports whether the request may have been to one of the kinds. One with no verb may be to any.
func (r request) isTo(resources ...string) bool {
	return r.verb == "" || slices.ContainsFunc(resources, r.ref.Is)
}

func (r request) String() string {
	if r.verb == "" {
		return "a change that the audit log does not show"
	}
	return printable.Line(fmt.Sprintf("the request by %s to %s %s %s", r.user, r.verb, r.ref.GroupResource(), kube.QualifiedName(r.ref.Namespace, r.ref.Name)))
}

// A place is one kind in one home.
type place struct {
	home     string
	resource schema.GroupResource
}

// A change is the last in its place.
type change struct {
	request
	// rested is a time by which the controllers have seen it, and so have set any timer for it.
	rested time.Time
	// worked is when the control plane last made a change in the place.
	worked time.Time
}

// An attempt is one controller's writes in one place.
type attempt struct {
	controller string
	place
}

// A failure is the last of an attempt, and how many there have been in a row.
type failure struct {
	request
	count int
}

// A deletion is that of a namespace.
type deletion struct {
	// pending is set from a change in the namespace until the namespace controller next looks at it.
	pending  time.Time
	hastened bool
}

func newRequests() *requests {
	return &requests{
		unfinished: map[string]request{}, changes: map[place]*change{}, failures: map[attempt]failure{}, served: map[string]time.Time{},
		written: sets.New[schema.GroupResource](), deleted: map[string]*deletion{},
	}
}

// Break implements audit.Observer.
func (r *requests) Break(error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(r.unfinished)
	r.broken = time.Now()
}

// Observe implements audit.Observer.
func (r *requests) Observe(e *audit.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.tidy()
	now := requestOf(e)
	if now.byController {
		r.served[now.home()] = now.at
	}
	// A poll's writes never end, and the log does not show that they change nothing. See Query.
	if e.Timed() && !e.ObjectRef.Is("namespaces") {
		r.written.Insert(e.ObjectRef.GroupResource())
		return
	}
	if e.Begins() {
		r.unfinished[e.AuditID] = now
		return
	}
	delete(r.unfinished, e.AuditID)
	if e.ObjectRef.Chatter() {
		return
	}
	r.observeNamespaces(e, now)
	where := place{home: now.home(), resource: e.ObjectRef.GroupResource()}
	tried := attempt{controller: now.user, place: where}
	switch {
	case e.Changes():
		delete(r.failures, tried)
		r.noteChange(where, now, e.ByControlPlane())
	case now.byController && !e.Succeeded() && e.ResponseStatus.Code != http.StatusNotFound:
		r.failures[tried] = failure{request: now, count: r.failures[tried].count + 1}
	}
}

func (r *requests) noteChange(where place, now request, byControlPlane bool) {
	r.written.Insert(where.resource)
	last := r.changes[where]
	if last == nil {
		last = &change{}
		r.changes[where] = last
	}
	last.request, last.rested = now, now.at.Add(reactionTime)
	if byControlPlane {
		last.worked = now.at
	}
}

func (r *requests) observeNamespaces(e *audit.Event, now request) {
	isNamespace := e.ObjectRef.Is("namespaces")
	switch d := r.deleted[now.home()]; {
	case isNamespace && e.Changes() && e.Verb == "delete":
		r.deleted[now.home()] = &deletion{pending: now.at}
	case d == nil:
	case isNamespace && e.Changes() && e.ObjectRef.Subresource == "finalize" && e.ByControlPlane():
		delete(r.deleted, now.home())
	case !e.ByNamespaceController() && e.Changes():
		d.pending = now.at
	// The namespace controller reads the namespace each time that it starts to empty it.
	case isNamespace && e.ByNamespaceController() && e.Verb == "get":
		d.pending = time.Time{}
	}
}

func (r *requests) tidy() {
	if time.Since(r.tidied) < memory {
		return
	}
	r.tidied = time.Now()
	old := func(at time.Time) bool { return time.Since(at) > memory }
	maps.DeleteFunc(r.unfinished, func(_ string, begun request) bool { return old(begun.at) })
	maps.DeleteFunc(r.changes, func(_ place, last *change) bool { return old(last.at) })
	maps.DeleteFunc(r.failures, func(_ attempt, last failure) bool { return old(last.at) })
	maps.DeleteFunc(r.served, func(_ string, at time.Time) bool { return old(at) })
}

// noteRest notes that the cluster has just been at rest, after the changes up to a time.
func (r *requests) noteRest(after time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	for _, last := range r.changes {
		if last.at.Before(after) && now.Before(last.rested) {
			last.rested = now
		}
	}
}

// A tally sums up the requests within a scope.
type tally struct {
	// unfinished describes a request that has not ended, if there is one.
	unfinished string
	changes    []change
	failures   []failure
	// changed is the time of the last change, which lastChange describes.
	changed    time.Time
	lastChange string
	worked     time.Time

	// These are about all of the controllers' requests. serving is set if a recent one has not ended.
	serving              bool
	served, servedOthers time.Time
}

// tally takes the time of a change whose place is unknown, as in a Query.
func (r *requests) tally(covers scope.Func, unplaced time.Time) tally {
	r.mu.Lock()
	defer r.mu.Unlock()
	unplaced = track.Latest(unplaced, r.broken)
	t := tally{changes: []change{{request: request{at: unplaced}, rested: unplaced.Add(reactionTime)}}}
	for _, begun := range r.unfinished {
		if covers(begun.home()) {
			t.unfinished = begun.String() + " has not been answered"
		}
		// Another test's request may hang in its webhook.
		t.serving = t.serving || begun.byController && time.Since(begun.at) < reactionTime
	}
	for where, last := range r.changes {
		if covers(where.home) {
			t.changes = append(t.changes, *last)
			t.worked = track.Latest(t.worked, last.worked)
		}
	}
	last := slices.MaxFunc(t.changes, func(a, b change) int { return a.at.Compare(b.at) })
	t.changed, t.lastChange = last.at, last.String()
	for tried, last := range r.failures {
		if covers(tried.home) {
			t.failures = append(t.failures, last)
		}
	}
	for home, at := range r.served {
		t.served = track.Latest(t.served, at)
		if !covers(home) {
			t.servedOthers = track.Latest(t.servedOthers, at)
		}
	}
	return t
}

func (r *requests) everWritten(resource string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.written.Has(schema.ParseGroupResource(resource))
}

// terminating returns the deletions within a scope that the namespace controller has yet to see to,
// and counts them as hastened from now on.
func (r *requests) terminating(covers scope.Func) map[string]deletion {
	r.mu.Lock()
	defer r.mu.Unlock()
	found := map[string]deletion{}
	for name, d := range r.deleted {
		if covers(name) && !d.pending.IsZero() {
			found[name] = *d
			d.hastened = true
		}
	}
	return found
}
