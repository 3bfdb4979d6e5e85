package operator

import (
	"context"
	"net/http"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/faults"
)

// A Tap stands between a cluster and those who write to it.
type Tap interface {
	// RoundTrip answers a write, usually by sending it.
	RoundTrip(Write) (*http.Response, error)
	// Observe is given the audit log's events. It must make no request.
	Observe(*audit.Event)
}

// A Write is a request to change something. Of those about Events and Leases, only a create counts.
type Write struct {
	faults.Request
	HTTP *http.Request
	// Next leads to the API server.
	Next http.RoundTripper
	// Manager is nil if a test makes the request.
	Manager *Manager
	// Callers are the reconciles that may be making it.
	Callers []Caller
}

// A Caller is a reconcile that makes a request.
type Caller struct {
	types.NamespacedName
	// Routine is set if a RequeueAfter began it.
	Routine bool

	record *record
}

// Attach waits until there is no other Tap, and puts one in place. A nil one only keeps the others waiting.
func (o *Operator) Attach(ctx context.Context, tap Tap) (detach func(), _ error) {
	select {
	case o.tapTurn <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	o.locked(func() { o.tap = tap })
	return func() {
		o.locked(func() { o.tap = nil })
		<-o.tapTurn
	}, nil
}

// Tap returns the one that is in place, or nil.
func (o *Operator) Tap() (tap Tap) {
	o.locked(func() { tap = o.tap })
	return tap
}

// CatchUp gives the Tap the events of every request that has returned.
func (o *Operator) CatchUp() { o.log.Sync() }

// send passes a request on, by way of the Tap if it is a write. m is nil for a test's request.
func (o *Operator) send(m *Manager, request faults.Request, r *http.Request, next http.RoundTripper) (*http.Response, error) {
	if !request.Stores() || request.Chatter() && request.Verb != "create" {
		return next.RoundTrip(r)
	}
	if m != nil && m.Crashed() && !request.Chatter() {
		return faults.Fail(r, ErrCrashed)
	}
	tap := o.Tap()
	if tap == nil {
		return next.RoundTrip(r)
	}
	w := Write{Request: request, HTTP: r, Next: next, Manager: m}
	if m != nil {
		w.Callers = m.callersOf(r.Context())
	}
	return tap.RoundTrip(w)
}

func (m *Manager) callersOf(ctx context.Context) (callers []Caller) {
	m.operator.mu.Lock()
	defer m.operator.mu.Unlock()
	for _, r := range m.callers(ctx) {
		callers = append(callers, Caller{NamespacedName: r.request.NamespacedName, Routine: r.onTimer() && !r.Fired.Retry, record: r})
	}
	return callers
}

// Repeat queues the reconcile again. done reports whether that has ended, or never will.
func (c Caller) Repeat() (done func() bool) {
	queued, controller := time.Now(), c.record.controller
	controller.Queue.Add(c.record.request, nil)
	return func() (done bool) {
		controller.manager.operator.locked(func() { done = c.record.Finished.After(queued) || controller.manager.stopping })
		return done
	}
}
