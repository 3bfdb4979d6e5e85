package operator

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// ErrCrashed is what a manager's clients get after Crash.
var ErrCrashed = errors.New("kcmtest.Interrupt has crashed the manager that this client is from; " +
	"use kcmtest.Client in a test, and make the operator's clients inside the setup function")

// Crash ends the manager's work at once: it begins no more reconciles, and its writes fail. It counts as
// starting until Restart, which the caller must call, but not from within a request.
//
// It can still write Leases, or its successor would have to wait for them to run out.
func (m *Manager) Crash() { m.operator.locked(func() { m.crashed = true }) }

// Crashed reports whether Crash has been called. Nothing that goes wrong after that is the operator's fault.
func (m *Manager) Crashed() (crashed bool) {
	m.operator.locked(func() { crashed = m.crashed })
	return crashed
}

// A hold keeps the events of some kinds from a manager's watches.
type hold struct {
	covers func(schema.GroupResource) bool
	ended  chan struct{}
}

// Hold keeps back the events of the kinds that covers accepts, in place of any that were held before.
// The manager does not settle until covers is nil, or it stops.
func (m *Manager) Hold(covers func(schema.GroupResource) bool) {
	var next *hold
	if covers != nil {
		next = &hold{covers: covers, ended: make(chan struct{})}
	}
	if last := m.held.Swap(next); last != nil {
		close(last.ended)
	}
}

// LaggingUnheld is like Lagging, but leaves out the informers that are held.
func (o *Operator) LaggingUnheld(ctx context.Context, managers []*Manager, covers scope.Func) string {
	return firstLag(ctx, slices.DeleteFunc(o.informersOf(managers), func(i *informer) bool {
		held := i.manager.held.Load()
		return held != nil && held.covers(i.kind.GroupResource())
	}), covers)
}

// A holdableWatch is the body of a watch's response.
type holdableWatch struct {
	io.ReadCloser
	manager  *Manager
	resource schema.GroupResource
	// exempt is a hold that does not apply, or nil.
	exempt *hold
}

func (m *Manager) holdable(request faults.Request, response *http.Response, r *http.Request) io.ReadCloser {
	w := holdableWatch{ReadCloser: response.Body, manager: m, resource: request.GroupResource()}
	// A new informer may get its first state through the watch, and would never sync.
	if r.URL.Query().Has("sendInitialEvents") {
		w.exempt = m.held.Load()
	}
	return w
}

func (w holdableWatch) Read(buffer []byte) (int, error) {
	n, err := w.ReadCloser.Read(buffer)
	for {
		held := w.manager.held.Load()
		if held == nil || held == w.exempt || !held.covers(w.resource) {
			return n, err
		}
		<-held.ended
	}
}
