package deletions

import (
	"context"
	"fmt"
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

// A Miss is a test's request that failed because its object was gone or had changed. The zero value is none.
type Miss struct {
	Verb, Subresource string
	NotFound          bool
	At                time.Time
}

// IsWrite reports whether the request was to change or delete the object.
func (m Miss) IsWrite() bool { return m.Verb != "" && m.Verb != "get" }

func (m Miss) String() string {
	target, outcome := "it", "was refused"
	if m.Subresource != "" {
		target = "its " + m.Subresource
	}
	if m.NotFound {
		outcome = "got NotFound"
	}
	return fmt.Sprintf("a request to %s %s %s", m.Verb, target, outcome)
}

// A pendingMiss has not been explained yet.
type pendingMiss struct {
	Miss
	ref              audit.Ref
	auditID, message string
}

// missOf reports whether an event is a miss. It judges by the status code, since the audit
// log has no bodies for these requests.
func missOf(e *audit.Event) (pendingMiss, bool) {
	ref, status := e.ObjectRef, e.ResponseStatus
	m := Miss{Verb: e.Verb, Subresource: ref.Subresource, NotFound: status.Code == http.StatusNotFound, At: time.Now()}
	// A create fails for lack of its namespace or for its content, and not because of an earlier object.
	ownFault := e.Verb == "create" && ref.Subresource == "" && status.Code != http.StatusConflict
	missed := isMissStatus(status.Code) && ref.Name != "" && e.ByTest() && !ownFault
	return pendingMiss{Miss: m, ref: ref.Whole(), auditID: e.AuditID, message: status.Message}, missed
}

func isMissStatus(code int) bool {
	return code == http.StatusNotFound || code == http.StatusConflict || code == http.StatusUnprocessableEntity
}

// explainMisses explains the queued misses. It holds back any whose cause may be yet to come.
func (r *Record) explainMisses() {
	r.misses = slices.DeleteFunc(r.misses, func(m pendingMiss) bool {
		if r.awaitsCause(m) {
			return false
		}
		r.explainMiss(m)
		return true
	})
}

// awaitsCause reports whether a miss may be due to an action that has not been published. An object
// disappears a moment before the audit event of its deletion is written, and the reason for the
// deletion can take a search.
func (r *Record) awaitsCause(m pendingMiss) bool {
	for _, ref := range r.removing {
		if ref.Covers(m.ref) && time.Since(m.At) < missPatience {
			return true
		}
	}
	return slices.ContainsFunc(r.owners.inquiries, func(q *inquiry) bool { return q.action.Ref() == m.ref })
}

// Explaining returns a copy of a client's config. If a request through it fails because of something
// that a controller did, the reason is logged before the request returns, so that it appears in the
// output of the same test. Each request is marked, so that none of the operator's is taken for a test's.
func (r *Record) Explaining(config *rest.Config) *rest.Config {
	if r.log.Off() != nil {
		return config
	}
	return kube.Intercept(config, r.roundTrip)
}

func (r *Record) roundTrip(request *http.Request, next http.RoundTripper) (*http.Response, error) {
	request = audit.MarkCaller(request)
	response, err := next.RoundTrip(request)
	if err != nil || audit.FromOperator(request) || !isMissStatus(response.StatusCode) {
		return response, err
	}
	// Other tests' misses are no reason to wait.
	own := func(m pendingMiss) bool { return m.auditID == response.Header.Get(audit.IDHeader) }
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
