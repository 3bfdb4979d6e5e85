package audit

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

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
		l.actions.record.explain(m)
		return true
	})
}

// Expect announces a deletion by kcmenv itself. Call done once it is in the record.
func (l *Log) Expect(resource schema.GroupResource, namespace, name string) (done func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Earlier events must come first. Denials reports a log that cannot be read.
	_ = l.sync()
	l.expected++
	id := fmt.Sprint("expected-", l.expected)
	l.removing[id] = objectRef{APIGroup: resource.Group, Resource: resource.Resource, Namespace: namespace, Name: name}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.removing, id)
	}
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
		t.log.settle(request.Context())
	}
	return response, err
}

// WrappedRoundTripper lets client-go reach the connections, to close them or to upgrade one.
func (t explaining) WrappedRoundTripper() http.RoundTripper { return t.next }

func (l *Log) settle(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, missPatience)
	defer cancel()
	// The request's own outcome is all that its caller may hear of.
	_ = kube.Poll(ctx, func() (bool, error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err := l.sync()
		return len(l.misses) == 0, err
	})
}
