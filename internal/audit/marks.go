package audit

import (
	"crypto/rand"
	"net/http"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/caller"
)

// IDHeader has a request's audit id. A client may choose the id, which is how a request is marked.
const IDHeader = "Audit-Id"

// These begin the audit ids of marked requests.
const (
	testPrefix     = "test-"
	operatorPrefix = "operator-"
	timedPrefix    = operatorPrefix + "timed-"
)

// MarkCaller returns a copy of a request, whose events show whether a test or the operator made it.
// It must be called on the goroutine that makes the request.
func MarkCaller(r *http.Request) *http.Request {
	if test, isTest := caller.Identify(); isTest {
		return mark(r, testPrefix+test.Goroutine+"-"+test.Wait+"-")
	}
	return mark(r, operatorPrefix)
}

// MarkTimed returns a copy of a request, whose events show that one of the operator's timers led to it.
func MarkTimed(r *http.Request) *http.Request { return mark(r, timedPrefix) }

func mark(r *http.Request, prefix string) *http.Request {
	if r.Header.Get(IDHeader) != "" {
		return r
	}
	r = r.Clone(r.Context())
	r.Header.Set(IDHeader, prefix+rand.Text())
	return r
}

// FromOperator reports whether a request has been marked as the operator's.
func FromOperator(r *http.Request) bool {
	return strings.HasPrefix(r.Header.Get(IDHeader), operatorPrefix)
}

// Timed reports whether the request was given to MarkTimed.
func (e *Event) Timed() bool { return strings.HasPrefix(e.AuditID, timedPrefix) }

// ByTest reports whether a test may have made the request. If it is not marked, so may the operator.
func (e *Event) ByTest() bool {
	return !e.ByControlPlane() && !strings.HasPrefix(e.AuditID, operatorPrefix)
}

// Test returns where in a test the request comes from, or the zero value if it is not marked as a test's.
func (e *Event) Test() caller.Test {
	mark, found := strings.CutPrefix(e.AuditID, testPrefix)
	if !found {
		return caller.Test{}
	}
	goroutine, rest, _ := strings.Cut(mark, "-")
	wait, _, _ := strings.Cut(rest, "-")
	return caller.Test{Goroutine: goroutine, Wait: wait}
}
