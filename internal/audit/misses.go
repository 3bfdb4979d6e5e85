package audit

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// missPatience limits the wait for the audit event of a controller's unfinished request.
const missPatience = time.Second

// A miss is a request, from the test or its operator, that failed because the object was
// gone or had changed.
type miss struct {
	ref      objectRef
	verb     string
	notFound bool
	at       time.Time
}

// missOf reports whether an event is a miss. It judges by the status code, since the audit
// log has no bodies for these requests.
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

// explainMisses explains the queued misses. It holds back any that a controller's
// unfinished request may have caused, because an object disappears a moment before the
// audit event of its deletion is written.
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

// Explaining wraps a client's transport. If a request fails because of something that a
// controller did, the reason is logged before the request returns, so that it appears in
// the output of the same test.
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

// CatchUp is like Sync, but also waits for the controllers' unfinished requests.
// Afterwards, the deletion log includes any removal that the caller has already observed.
func (l *Log) CatchUp() {
	var awaited []string
	l.syncUntil(context.Background(), func() bool {
		if awaited == nil {
			awaited = slices.Collect(maps.Keys(l.removing))
		}
		return !slices.ContainsFunc(awaited, func(id string) bool { return l.removing[id] != objectRef{} })
	})
}

// syncUntil reads the log until done reports true, for at most missPatience. It calls done
// with l.mu held.
func (l *Log) syncUntil(ctx context.Context, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, missPatience)
	defer cancel()
	// The error is ignored here, because Denials reports a log that cannot be read.
	_ = kube.Poll(ctx, func() (bool, error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err := l.sync()
		return done(), err
	})
}
