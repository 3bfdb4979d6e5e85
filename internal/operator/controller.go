package operator

import (
	"context"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	// SlowTimer is the shortest timer that may go on for ever while its reconciles change things. That
	// is a heartbeat. With a shorter timer, it is a hot loop.
	SlowTimer = time.Second
	// LoopGap is the longest pause within a Loop.
	LoopGap = 1500 * time.Millisecond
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

// A History is what has become of one request of one controller.
type History struct {
	// Began and Ended are those of the last reconcile. Began is the later while that runs.
	Began, Ended time.Time
	// Finished is when the last reconcile that has ended began.
	Finished time.Time
	// Prompted is when an event last began a reconcile, and Timed when a timer did.
	Prompted, Timed time.Time
	// Changed is when a reconcile last changed something.
	Changed time.Time
	Result  reconcile.Result
	// Failure is set if the last reconcile failed. Cured is an earlier one that was more than a lost
	// race, and Panic is the last panic.
	Failure, Cured, Panic *Failure
	Loop                  Loop

	// Retried is set if the last timer was a back-off.
	Retried bool
	// beats counts the timers in a row, before the last, after which something changed.
	beats int
}

// Beats returns how many slow timers or retries in a row have each led to a change.
func (h History) Beats() int {
	if h.Timed.IsZero() || h.Changed.Before(h.Timed) && h.Ended.After(h.Timed) {
		return 0
	}
	return h.beats + 1
}

// A Loop is a series of reconciles that follow one another without a rest.
type Loop struct {
	Since, Last time.Time
	// Runs counts them, and Writing those that changed more than a status.
	Runs, Writing int
}

// A Failure is the error of a reconcile. It is never changed.
type Failure struct {
	Err error
	// Frames is set for a panic, and holds the operator's own.
	Frames []string
	// Count is how many failures there have been in a row, from Since until At.
	Count     int
	Since, At time.Time
	// Refused is set if the reconcile met one of the test's refusals.
	Refused bool
}

// Terminal reports whether the reconcile is not retried.
func (f *Failure) Terminal() bool { return errors.Is(f.Err, reconcile.TerminalError(nil)) }

// after returns f as the next in a row after previous, which may be nil.
func (f Failure) after(previous *Failure) *Failure {
	f.Count, f.Since = 1, f.At
	if previous != nil {
		f.Count, f.Since = previous.Count+1, previous.Since
	}
	return &f
}

type record struct {
	History
	controller *Controller
	request    reconcile.Request
	// excused is the last panic that a test has expected, or has failed for.
	excused  *Failure
	children map[audit.Ref]kube.Object

	// These are about the last reconcile.
	fired              *track.Timer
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
	if fired := c.Queue.Begin(request); fired != nil {
		c.manager.operator.locked(func() { c.recordOf(request).fired = fired })
	}
}

type recordKey struct{}

// Reconcile calls the operator's reconciler, unless the request is about another test's namespace.
func (c *Controller) Reconcile(ctx context.Context, request reconcile.Request, reconciler reconcile.Reconciler) (result reconcile.Result, err error) {
	if !c.manager.serves(home(request)) {
		return reconcile.Result{}, nil
	}
	r := c.begin(request)
	defer func() {
		value := recover()
		if value == nil {
			c.end(r, result, Failure{Err: err})
			return
		}
		c.end(r, result, Failure{Err: fmt.Errorf("panic: %v", value), Frames: panicFrames()})
		panic(value) //nolint:forbidigo // It is the operator's, and its controller decides whether to recover.
	}()
	return reconciler.Reconcile(context.WithValue(ctx, recordKey{}, r), request)
}

func (c *Controller) begin(request reconcile.Request) *record {
	goroutine, now := currentGoroutine(), time.Now()
	c.manager.operator.mu.Lock()
	defer c.manager.operator.mu.Unlock()
	r := c.recordOf(request)
	r.noteCause(r.fired, now)
	r.Began, r.fired, r.goroutine, r.refused, r.wroteSpec = now, nil, goroutine, false, false
	c.manager.reconciling[r] = true
	return r
}

// noteCause notes why a reconcile begins: because of a timer, or for nil, an event.
func (h *History) noteCause(fired *track.Timer, now time.Time) {
	beat := fired != nil && (fired.Retry || fired.Delay >= SlowTimer)
	rest := now.Sub(h.Loop.Last)
	if rest > LoopGap || beat && rest > SlowTimer/2 {
		h.Loop = Loop{Since: now}
	}
	if fired == nil || !beat && h.Changed.After(h.Timed) {
		h.Loop.Runs++
		h.Loop.Last = now
	}
	if fired == nil {
		h.Prompted = now
		return
	}
	h.beats = h.Beats()
	if !beat || fired.Retry != h.Retried {
		h.beats = 0
	}
	h.Timed, h.Retried = now, fired.Retry
}

func (c *Controller) end(r *record, result reconcile.Result, failure Failure) {
	o := c.manager.operator
	expected := failure.Err != nil && o.Expects(home(r.request), failure.Err.Error())
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(c.manager.reconciling, r)
	failure.At, failure.Refused = time.Now(), r.refused
	r.Finished, r.Ended, o.lastRun = r.Began, failure.At, failure.At
	if r.Loop.Last.Equal(r.Began) {
		r.Loop.Last = r.Ended
	}
	if r.wroteSpec {
		r.Loop.Writing++
	}
	if c.manager.stopping {
		return
	}
	r.Result = result
	if failure.Frames != nil {
		r.Panic = failure.after(r.Panic)
	}
	if failure.Frames != nil && expected {
		r.excused = r.Panic
	}
	if failure.Err != nil {
		r.Failure = failure.after(r.Failure)
		return
	}
	if r.Failure != nil && !lostRace(r.Failure) {
		r.Cured = r.Failure
	}
	r.Failure = nil
}

// lostRace reports whether a failure is one that every operator meets, because its cache lags.
func lostRace(f *Failure) bool {
	const mostTries = 5
	return f.Count <= mostTries && (apierrors.IsConflict(f.Err) || apierrors.IsAlreadyExists(f.Err) || apierrors.IsNotFound(f.Err))
}
