package operator

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// A Controller is one of a Manager's controllers.
type Controller struct {
	Queue track.Queue[reconcile.Request]

	name    string
	manager *Manager

	started bool
	// needsCache is set if the controller has a source that watches a kind.
	needsCache bool
	// own is the kind that its requests name, or nothing if that is unknown.
	own     kube.Kind
	watches sets.Set[schema.GroupResource]
	records map[reconcile.Request]*record
}

// NewController returns a Controller that counts as starting until SetStarted.
func (m *Manager) NewController(name string) *Controller {
	c := &Controller{name: name, manager: m, watches: sets.New[schema.GroupResource](), records: map[reconcile.Request]*record{}}
	m.operator.locked(func() { m.controllers = append(m.controllers, c) })
	return c
}

// SetStarted notes that a worker has asked for work, which it does once the sources have started.
func (c *Controller) SetStarted(needsCache bool) {
	c.manager.operator.locked(func() { c.started, c.needsCache = true, needsCache })
}

type record struct {
	History
	controller *Controller
	request    reconcile.Request
	// excused is the last panic that a test has expected, or has failed for.
	excused  *Failure
	children map[audit.Ref]kube.Object

	// These are about the last reconcile.
	cause              track.Cause
	goroutine          string
	refused, wroteSpec bool
}

func home(request reconcile.Request) string { return scope.Home(request.Namespace, request.Name) }

// recordOf returns a request's record. The caller must hold the lock.
func (c *Controller) recordOf(request reconcile.Request) *record {
	if c.records[request] == nil {
		c.records[request] = &record{controller: c, request: request}
	}
	return c.records[request]
}

// Take notes that a worker has got a request from the work queue.
func (c *Controller) Take(request reconcile.Request) {
	cause := c.Queue.Begin(request)
	c.manager.operator.locked(func() { c.recordOf(request).cause = cause })
}

type recordKey struct{}

// Reconcile calls the operator's reconciler, unless the request is about another test's namespace, or
// the manager has crashed.
func (c *Controller) Reconcile(ctx context.Context, request reconcile.Request, reconciler reconcile.Reconciler) (result reconcile.Result, err error) {
	if !c.manager.serves(home(request)) || c.manager.Crashed() {
		return reconcile.Result{}, nil
	}
	r := c.begin(request)
	defer func() {
		value := recover()
		if value == nil {
			c.end(r, result, Failure{Err: err})
			return
		}
		c.end(r, result, Failure{Err: fmt.Errorf("panic: %v", value), Frames: caller.PanicFrames(reconcileFrame)})
		panic(value) //nolint:forbidigo // It is the operator's, and its controller decides whether to recover.
	}()
	return reconciler.Reconcile(context.WithValue(ctx, recordKey{}, r), request)
}

func (c *Controller) begin(request reconcile.Request) *record {
	goroutine, now := caller.Goroutine(), time.Now()
	c.manager.operator.mu.Lock()
	defer c.manager.operator.mu.Unlock()
	r := c.recordOf(request)
	r.begin(r.cause, now)
	r.goroutine, r.refused, r.wroteSpec = goroutine, false, false
	c.manager.reconciling[r] = true
	return r
}

func (c *Controller) end(r *record, result reconcile.Result, outcome Failure) {
	o := c.manager.operator
	excused := outcome.Err != nil && o.Excuse(home(r.request), outcome.Err.Error())
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(c.manager.reconciling, r)
	// Stopping makes a reconcile fail, which is no fault of the operator's.
	if c.manager.stopping || c.manager.crashed {
		r.Ended = time.Now()
		return
	}
	outcome.Refused = r.refused
	if r.wroteSpec {
		outcome.Writing = 1
	}
	r.end(result, outcome)
	c.manager.slowest = max(c.manager.slowest, r.Ended.Sub(r.Began))
	if outcome.Frames != nil && excused {
		r.excused = r.Panic
	}
}
