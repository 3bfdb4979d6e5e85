package managers

import (
	"sync"
	"time"

	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/controller/priorityqueue"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/operator"
)

// A watchedQueue is a controller's work queue, with a track.Queue in front of it. It is always a
// priority queue, as the controller's own wrapper would be, and has priorities if the inner one does.
type watchedQueue struct {
	workqueue.TypedRateLimitingInterface[reconcile.Request]
	controller *operator.Controller
	limiter    workqueue.TypedRateLimiter[reconcile.Request]
	get        func() (_ reconcile.Request, priority int, shutDown bool)
	started    func()
}

var _ priorityqueue.PriorityQueue[reconcile.Request] = &watchedQueue{}

func newWatchedQueue(
	c *operator.Controller, inner workqueue.TypedRateLimitingInterface[reconcile.Request],
	limiter workqueue.TypedRateLimiter[reconcile.Request], needsCache bool,
) *watchedQueue {
	q := &watchedQueue{TypedRateLimitingInterface: inner, controller: c, limiter: limiter, started: sync.OnceFunc(func() { c.SetStarted(needsCache) })}
	if prioritized, ok := inner.(priorityqueue.PriorityQueue[reconcile.Request]); ok {
		q.get = prioritized.GetWithPriority
		c.Queue.Merges = true
		c.Queue.Push = func(request reconcile.Request, priority *int) {
			prioritized.AddWithOpts(priorityqueue.AddOpts{Priority: priority}, request)
		}
		return q
	}
	q.get = func() (reconcile.Request, int, bool) {
		request, shutDown := inner.Get()
		return request, 0, shutDown
	}
	c.Queue.Push = func(request reconcile.Request, _ *int) { inner.Add(request) }
	return q
}

func (q *watchedQueue) AddWithOpts(options priorityqueue.AddOpts, requests ...reconcile.Request) {
	if !q.controller.Queue.Merges {
		options.Priority = nil
	}
	for _, request := range requests {
		delay := options.After
		if options.RateLimited {
			if backOff := q.limiter.When(request); delay <= 0 || backOff < delay {
				delay = backOff
			}
		}
		if delay > 0 || options.RateLimited {
			q.controller.Queue.AddAfter(request, delay, options.RateLimited, options.Priority)
		} else {
			q.controller.Queue.Add(request, options.Priority)
		}
	}
}

func (q *watchedQueue) Add(request reconcile.Request) {
	q.AddWithOpts(priorityqueue.AddOpts{}, request)
}

func (q *watchedQueue) AddAfter(request reconcile.Request, delay time.Duration) {
	q.AddWithOpts(priorityqueue.AddOpts{After: delay}, request)
}

func (q *watchedQueue) AddRateLimited(request reconcile.Request) {
	q.AddWithOpts(priorityqueue.AddOpts{RateLimited: true}, request)
}

func (q *watchedQueue) Forget(request reconcile.Request) { q.limiter.Forget(request) }

func (q *watchedQueue) NumRequeues(request reconcile.Request) int {
	return q.limiter.NumRequeues(request)
}

func (q *watchedQueue) GetWithPriority() (reconcile.Request, int, bool) {
	q.started()
	request, priority, shutDown := q.get()
	if !shutDown {
		q.controller.Take(request)
	}
	return request, priority, shutDown
}

func (q *watchedQueue) Get() (reconcile.Request, bool) {
	request, _, shutDown := q.GetWithPriority()
	return request, shutDown
}

func (q *watchedQueue) Done(request reconcile.Request) {
	q.controller.Queue.End(request)
	q.TypedRateLimitingInterface.Done(request)
}

func (q *watchedQueue) ShutDown() {
	q.controller.Queue.Stop()
	q.TypedRateLimitingInterface.ShutDown()
}
