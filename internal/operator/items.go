package operator

import (
	"cmp"
	"fmt"
	"slices"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// An Item is one request of one controller, at one moment.
type Item struct {
	History
	Queue track.State

	request    reconcile.Request
	controller *Controller
	own        kube.Kind
	stopped    bool
	goroutine  string
	excused    *Failure
}

// Home returns that of the request.
func (i Item) Home() string { return home(i.request) }

// Controller returns a phrase that names the controller.
func (i Item) Controller() string { return fmt.Sprintf("controller %q", i.controller.name) }

// Object names what the request is about.
func (i Item) Object() string {
	return cmp.Or(i.own.Name, "the request") + " " + kube.QualifiedName(i.request.Namespace, i.request.Name)
}

// Reconciling reports whether the operator's reconciler is at work on the request.
func (i Item) Reconciling() bool { return i.Began.After(i.Ended) }

// Fire makes the item's timer go off now, if it has one.
func (i Item) Fire() { i.controller.Queue.Fire(i.request, i.Queue.Timer) }

// Expected reports whether the test has caused a failure, or expects it.
func (i Item) Expected(f *Failure) bool {
	return f.Refused && f.Frames == nil || i.controller.manager.operator.Excuse(i.Home(), f.Err.Error())
}

// TakePanic reports whether there has been a panic that no test expects, or has been told of.
func (i Item) TakePanic() bool {
	if i.Panic == i.excused {
		return false
	}
	i.controller.manager.operator.locked(func() { i.controller.recordOf(i.request).excused = i.Panic })
	return !i.Expected(i.Panic)
}

// Items returns the managers' requests within a scope, whether they are past, running or to come.
func (o *Operator) Items(managers []*Manager, covers scope.Func) (items []Item) {
	var controllers []*Controller
	o.locked(func() {
		for _, m := range managers {
			controllers = append(controllers, m.controllers...)
		}
	})
	for _, c := range controllers {
		items = append(items, c.items()...)
	}
	return slices.DeleteFunc(items, func(i Item) bool { return !covers(i.Home()) })
}

func (c *Controller) items() (items []Item) {
	// The queue comes first. If it no longer holds a request, then the record is complete.
	states := c.Queue.States()
	c.manager.operator.mu.Lock()
	defer c.manager.operator.mu.Unlock()
	items = make([]Item, 0, len(c.records))
	for request, r := range c.records {
		items = append(items, Item{History: r.History, Queue: states[request], request: request, goroutine: r.goroutine, excused: r.excused})
		delete(states, request)
	}
	for request, state := range states {
		items = append(items, Item{Queue: state, request: request})
	}
	for n := range items {
		items[n].controller, items[n].own, items[n].stopped = c, c.own, c.manager.stopping
	}
	return items
}

// Starting says which of the managers, or of their controllers, has not started yet, or returns "".
// It returns an error for one that does not work, or cannot be watched.
func (o *Operator) Starting(managers []*Manager) (starting string, _ error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, m := range managers {
		if trouble := cmp.Or(m.trouble, m.blind); trouble != nil {
			return "", trouble
		}
		if !m.ready || m.crashed {
			starting = "a manager is starting"
		}
		if m.held.Load() != nil {
			starting = "a manager's cache is being held back"
		}
		for _, c := range m.controllers {
			switch {
			case !c.started && m.missing != nil:
				return "", fmt.Errorf("controller %q has not started: %w", c.name, m.missing)
			case !c.started:
				starting = fmt.Sprintf("controller %q is waiting for its caches to fill", c.name)
			case c.needsCache && c.watches.Len() == 0:
				return "", fmt.Errorf("controller %q cannot be watched, because none of its events come from the manager's informers; "+
					"use mgr.GetCache() in its sources, and have any NewCache pass its options on to cache.New", c.name)
			}
		}
	}
	return starting, nil
}
