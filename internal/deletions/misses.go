package deletions

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// missPatience limits the wait for the audit event of a controller's unfinished request.
const missPatience = time.Second

// A miss is a request, from the test or its operator, that failed because the object was
// gone or had changed.
type miss struct {
	auditID  string
	ref      audit.Ref
	verb     string
	notFound bool
	at       time.Time
}

// missOf reports whether an event is a miss. It judges by the status code, since the audit
// log has no bodies for these requests.
func missOf(e *audit.Event) (miss, bool) {
	m := miss{auditID: e.AuditID, ref: e.ObjectRef, verb: e.Verb, notFound: e.ResponseStatus.Code == http.StatusNotFound, at: time.Now()}
	if m.ref.Subresource != "" {
		m.verb, m.ref.Subresource = "", ""
	}
	return m, isMissStatus(e.ResponseStatus.Code) && m.ref.Name != "" && !e.ByControlPlane()
}

func isMissStatus(code int) bool {
	return code == http.StatusNotFound || code == http.StatusConflict || code == http.StatusUnprocessableEntity
}

// explainMisses explains the queued misses. It holds back any whose cause may be yet to come.
func (r *Record) explainMisses() {
	r.misses = slices.DeleteFunc(r.misses, func(m miss) bool {
		if r.awaitsCause(m) {
			return false
		}
		r.explain(m)
		return true
	})
}

// awaitsCause reports whether a miss may be due to an action that has not been published. An object
// disappears a moment before the audit event of its deletion is written, and the reason for the
// deletion can take a search.
func (r *Record) awaitsCause(m miss) bool {
	for _, ref := range r.removing {
		if ref.Covers(m.ref) && time.Since(m.at) < missPatience {
			return true
		}
	}
	return slices.ContainsFunc(r.owners.inquiries, func(q *inquiry) bool { return q.action.ref() == m.ref })
}

// Explaining returns a copy of a client's config. If a request through it fails because of something
// that a controller did, the reason is logged before the request returns, so that it appears in the
// output of the same test.
func (r *Record) Explaining(config *rest.Config) *rest.Config {
	if r.log.Off() != nil {
		return config
	}
	return kube.Intercept(config, r.roundTrip)
}

func (r *Record) roundTrip(request *http.Request, next http.RoundTripper) (*http.Response, error) {
	response, err := next.RoundTrip(request)
	if err != nil || !isMissStatus(response.StatusCode) {
		return response, err
	}
	// Other tests' misses are no reason to wait.
	own := func(m miss) bool { return m.auditID == response.Header.Get("Audit-Id") }
	r.await(request.Context(), missPatience+searchPatience, func() bool { return !slices.ContainsFunc(r.misses, own) })
	return response, nil
}

// CatchUp reads the audit log, and waits for the controllers' unfinished requests. Afterwards, the
// Record includes any removal that the caller has already observed.
func (r *Record) CatchUp() {
	unlock := r.current()
	requests := slices.Collect(maps.Keys(r.removing))
	unlock()
	unfinished := func(id string) bool { return r.removing[id] != audit.Ref{} }
	r.await(context.Background(), missPatience, func() bool { return !slices.ContainsFunc(requests, unfinished) })

	r.mu.Lock()
	// A request that is this slow, or whose last event was lost, must not delay the next caller too.
	maps.DeleteFunc(r.removing, func(id string, _ audit.Ref) bool { return slices.Contains(requests, id) })
	inquiries := slices.Clone(r.owners.inquiries)
	r.mu.Unlock()
	unconcluded := func(q *inquiry) bool { return slices.Contains(r.owners.inquiries, q) }
	r.await(context.Background(), missPatience, func() bool { return !slices.ContainsFunc(inquiries, unconcluded) })
}

// await reads the audit log until done reports true, or a time has passed. It calls done with r.mu held.
func (r *Record) await(ctx context.Context, patience time.Duration, done func() bool) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	// Running out of time only means that something is logged later.
	_ = kube.Poll(ctx, func() (bool, error) {
		defer r.current()()
		r.explainMisses()
		return done(), nil
	})
}
