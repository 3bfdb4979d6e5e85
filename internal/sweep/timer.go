package sweep

import (
	"slices"
	"sync"
	"time"
)

const (
	// controllerDelay is the fixed time that the namespace controller waits after it sees a
	// terminating namespace.
	controllerDelay = 5 * time.Second
	// wakeMargin allows for the controller seeing an event earlier or later than we do.
	wakeMargin = 250 * time.Millisecond
	// blindPass is how long the controller is assumed to take to empty a namespace, when
	// there is no audit log to show it.
	blindPass = time.Second
)

// A controllerTimer predicts when the real namespace controller may be working on a namespace.
//
// That controller empties a namespace by name. If kcmenv finalized the namespace meanwhile,
// the controller would go on to empty a new namespace of the same name. The controller's
// timer is also keyed by name, and outlives the namespace that started it.
type controllerTimer struct {
	mu    sync.Mutex
	wakes []wake
}

type wake struct {
	namespace string
	at        time.Time
}

// saw notes a watch event for a terminating namespace. Such an event starts the
// controller's timer, unless one is already running.
func (c *controllerTimer) saw(namespace string, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wakes = slices.DeleteFunc(c.wakes, func(w wake) bool { return now.Sub(w.at) > blindPass })
	if !slices.ContainsFunc(c.wakes, func(w wake) bool { return w.namespace == namespace && w.at.Sub(now) > wakeMargin }) {
		c.wakes = append(c.wakes, wake{namespace: namespace, at: now.Add(controllerDelay)})
	}
}

// busy reports whether the controller is about to empty the namespace. Unless logged says that the
// audit log would show it, that includes the time that the controller is assumed to take.
func (c *controllerTimer) busy(namespace string, now time.Time, logged bool) bool {
	after := blindPass
	if logged {
		after = wakeMargin
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.wakes, func(w wake) bool {
		return w.namespace == namespace && now.After(w.at.Add(-wakeMargin)) && now.Before(w.at.Add(after))
	})
}
