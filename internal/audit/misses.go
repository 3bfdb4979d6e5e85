package audit

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// missPatience bounds the wait for the event of a controller's request that is under way.
const missPatience = time.Second

// A miss is a request of the test's, or of its operator's, that found an object gone or changed.
type miss struct {
	ref      objectRef
	verb     string
	notFound bool
	at       time.Time
}

// missOf goes by the status, since the log has no bodies of these requests.
func missOf(e *event) (miss, bool) {
	m := miss{ref: e.ObjectRef, verb: e.Verb, notFound: e.ResponseStatus.Code == http.StatusNotFound, at: time.Now()}
	if m.ref.Subresource != "" {
		m.verb, m.ref.Subresource = "", ""
	}
	return m, isMissStatus(e.ResponseStatus.Code) && m.ref.Name != "" && !e.byControlPlane()
}

func isMissStatus(code int) bool {
	return code == http.StatusNotFound || code == http.StatusConflict || code == http.StatusUnprocessableEntity
}

// explainMisses keeps those back that a controller's unfinished request may account
// for. An object is gone a moment before the event of its deletion is written.
func (l *Log) explainMisses() {
	l.misses = slices.DeleteFunc(l.misses, func(m miss) bool {
		for _, ref := range l.removing {
			if ref.covers(m.ref) && time.Since(m.at) < missPatience {
				return false
			}
		}
		l.actions.record.explain(m, l.history)
		return true
	})
}

// Explaining wraps a client's transport. If a request fails because of what a
// controller did, that is logged before the request returns, and so within the same test.
func (l *Log) Explaining(next http.RoundTripper) http.RoundTripper {
	return explaining{next: next, log: l}
}

type explaining struct {
	next http.RoundTripper
	log  *Log
}

func (t explaining) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := t.next.RoundTrip(request)
	if err == nil && isMissStatus(response.StatusCode) {
		t.log.syncUntil(request.Context(), func() bool { return len(t.log.misses) == 0 })
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the connections, to close them or to upgrade one.
func (t explaining) WrappedRoundTripper() http.RoundTripper { return t.next }

// CatchUp is Sync that also waits for the controllers' requests that are under way.
// An object that has been seen to go is then in the record.
func (l *Log) CatchUp() {
	var awaited []string
	l.syncUntil(context.Background(), func() bool {
		if awaited == nil {
			awaited = slices.Collect(maps.Keys(l.removing))
		}
		return !slices.ContainsFunc(awaited, func(id string) bool { return l.removing[id] != objectRef{} })
	})
}

// syncUntil calls done with l.mu held, and gives up after missPatience.
func (l *Log) syncUntil(ctx context.Context, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, missPatience)
	defer cancel()
	// Denials reports a log that cannot be read.
	_ = kube.Poll(ctx, func() (bool, error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err := l.sync()
		return done(), err
	})
}
