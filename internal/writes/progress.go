package writes

import (
	"maps"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

const (
	// longestWrite is the API server's default limit on a request.
	longestWrite = time.Minute
	// passGap is longer than any pause between the requests that the namespace controller
	// makes while it empties a namespace once.
	passGap = 2 * time.Second
)

// progress tracks the work that has begun and not ended.
type progress struct {
	// writing holds the namespace of each unfinished write, by audit id.
	writing map[string]string
	// emptying is when the namespace controller was last at work in each namespace.
	emptying map[string]time.Time
	// lostAt is when events were last found to be missing.
	lostAt time.Time
}

func newProgress() progress {
	return progress{writing: map[string]string{}, emptying: map[string]time.Time{}}
}

func (p *progress) forget(lost error) {
	clear(p.writing)
	if lost != nil {
		p.lostAt = time.Now()
	}
}

func (p *progress) observe(e *audit.Event, now time.Time) {
	ref := e.ObjectRef
	if !e.Begins() {
		delete(p.writing, e.AuditID)
	} else if e.Writes() && ref.Namespace != "" && ref.Subresource == "" {
		p.writing[e.AuditID] = ref.Namespace
	}
	if !e.Succeeded() || !e.ByNamespaceController() {
		return
	}
	switch {
	case e.Verb == "get":
		maps.DeleteFunc(p.emptying, func(_ string, at time.Time) bool { return now.Sub(at) > passGap })
		if e.Response().Metadata.DeletionTimestamp != "" {
			p.emptying[ref.Name] = now
		}
	// The controller updates the status when it has been through every kind, to say what remains.
	// It skips the update if nothing has changed.
	case ref.Subresource == "status", ref.Subresource == "finalize":
		delete(p.emptying, ref.Name)
	case e.Verb == "deletecollection":
		p.emptying[ref.Namespace] = now
	}
}

// Unfinished returns the ids of the unfinished requests that may create an object in a namespace.
// complete is false if the start of another may have been lost.
func (x *Index) Unfinished(namespace string) (ids []string, complete bool) {
	defer x.current()()
	for id, target := range x.progress.writing {
		if target == namespace {
			ids = append(ids, id)
		}
	}
	return ids, time.Since(x.progress.lostAt) > longestWrite
}

// Emptying reports whether the namespace controller seems to be emptying a namespace now.
func (x *Index) Emptying(namespace string) bool {
	defer x.current()()
	return time.Since(x.progress.emptying[namespace]) < passGap
}
