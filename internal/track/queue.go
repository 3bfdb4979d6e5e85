// Package track tells how far a controller has got: what its work queue holds, and which objects
// its handlers have seen. It serves both the operator under test and kcmenv's own simulations.
package track

import (
	"sync"
	"time"

	"k8s.io/utils/ptr"
)

// A Timer is a delayed addition to a work queue.
type Timer struct {
	Due   time.Time
	Delay time.Duration
	// Retry is set if the delay is a back-off, so that nothing is gained by waiting for it.
	Retry bool
}

// A State is what a Queue knows of a key.
type State struct {
	Queued, Running bool
	// Prompted is set while the key is queued or running because of an event, and not only a timer.
	Prompted bool
	// Timer is the pending one, or nil.
	Timer *Timer
}

// A Queue stands in front of a work queue, whose own Len leaves out what is running or delayed. It
// runs the timers itself, so that it can show them and fire them early. Set the exported fields first.
type Queue[K comparable] struct {
	// Push adds a key to the work queue. priority may be nil.
	Push func(key K, priority *int)
	// Merges is set if a key is either queued or delayed, but never both, as in controller-runtime's
	// priority queue. In client-go's queue, a timer outlasts the events that come before it.
	Merges bool

	mu      sync.Mutex
	entries map[K]*entry
	stopped bool
}

type entry struct {
	// queued is set from before the key is pushed until after a worker has got it.
	queued  *Cause
	running *Cause

	timer         *Timer
	timerPriority *int
	cancel        func() bool
}

// A Cause is why a key was queued: by a timer, by an event, or by both.
type Cause struct {
	// Timer is nil if only events queued the key.
	Timer *Timer
	// At is when it was queued.
	At time.Time

	event    bool
	priority int
}

// update changes a key's entry with the lock held, and then pushes the key if change says so.
func (q *Queue[K]) update(key K, change func(*entry) (push bool, priority *int)) {
	q.mu.Lock()
	if q.entries == nil {
		q.entries = map[K]*entry{}
	}
	e := q.entries[key]
	if e == nil {
		e = &entry{}
		q.entries[key] = e
	}
	push, priority := change(e)
	if e.queued == nil && e.running == nil && e.timer == nil {
		delete(q.entries, key)
	}
	q.mu.Unlock()
	if push {
		q.Push(key, priority)
	}
}

// Add adds a key because of an event.
func (q *Queue[K]) Add(key K, priority *int) {
	q.update(key, func(e *entry) (bool, *int) {
		if q.Merges && e.timer != nil {
			priority = ptr.To(max(ptr.Deref(priority, 0), ptr.Deref(e.timerPriority, 0)))
			e.clearTimer()
		}
		push := e.enqueue(priority)
		e.queued.event = true
		return push, priority
	})
}

// enqueue reports whether the key must be pushed. A key that is queued is pushed again only to raise
// its priority. A worker may have just got it, and nothing would then show that it is to run twice.
func (e *entry) enqueue(priority *int) (push bool) {
	wanted := ptr.Deref(priority, 0)
	if e.queued == nil {
		e.queued = &Cause{At: time.Now(), priority: wanted}
		return true
	}
	push = wanted > e.queued.priority
	e.queued.priority = max(wanted, e.queued.priority)
	return push
}

func (e *entry) clearTimer() {
	e.cancel()
	e.timer = nil
}

// AddAfter adds a key after a delay. Of two timers for one key, the earlier counts.
func (q *Queue[K]) AddAfter(key K, delay time.Duration, retry bool, priority *int) {
	timer := &Timer{Due: time.Now().Add(delay), Delay: delay, Retry: retry}
	q.update(key, func(e *entry) (bool, *int) {
		if q.stopped || q.Merges && e.queued != nil || e.timer != nil && e.timer.Due.Before(timer.Due) {
			return false, nil
		}
		if e.timer != nil {
			e.clearTimer()
		}
		e.timer, e.timerPriority = timer, priority
		e.cancel = time.AfterFunc(delay, func() { q.Fire(key, timer) }).Stop
		return false, nil
	})
}

// Fire makes a key's timer go off now, unless it has gone off or been replaced.
func (q *Queue[K]) Fire(key K, timer *Timer) {
	q.update(key, func(e *entry) (bool, *int) {
		if timer == nil || e.timer != timer {
			return false, nil
		}
		e.clearTimer()
		push := e.enqueue(e.timerPriority)
		e.queued.Timer = timer
		return push, e.timerPriority
	})
}

// Begin notes that a worker has got a key from the work queue.
func (q *Queue[K]) Begin(key K) (cause Cause) {
	q.update(key, func(e *entry) (bool, *int) {
		e.running, e.queued = e.queued, nil
		if e.running == nil {
			e.running = &Cause{At: time.Now(), event: true}
		}
		cause = *e.running
		return false, nil
	})
	return cause
}

// End notes that the worker is done with a key. Call it before the work queue's Done, which may
// hand the key to another worker.
func (q *Queue[K]) End(key K) {
	q.update(key, func(e *entry) (bool, *int) {
		e.running = nil
		return false, nil
	})
}

// States returns the keys that are queued, running or delayed.
func (q *Queue[K]) States() map[K]State {
	q.mu.Lock()
	defer q.mu.Unlock()
	states := make(map[K]State, len(q.entries))
	for key, e := range q.entries {
		prompted := e.queued != nil && e.queued.event || e.running != nil && e.running.event
		states[key] = State{Queued: e.queued != nil, Running: e.running != nil, Prompted: prompted, Timer: e.timer}
	}
	return states
}

// Stop cancels the timers, and sets no more.
func (q *Queue[K]) Stop() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.stopped = true
	for _, e := range q.entries {
		if e.timer != nil {
			e.clearTimer()
		}
	}
}

// Latest returns the later of two times.
func Latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
