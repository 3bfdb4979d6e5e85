package cleanup

import (
	"slices"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

const (
	// controllerDelay is the namespace controller's constant wait after it sees a terminating namespace.
	controllerDelay = 5 * time.Second
	// wakeMargin allows for the controller seeing an event earlier or later than we do.
	wakeMargin = 250 * time.Millisecond
	// blindPass is how long a pass is taken to last when the audit log is not ours.
	blindPass = time.Second
)

// A controllerTimer tells when the real namespace controller may be at work on a name.
// It empties a namespace by name, so if we finalized one in the middle of its
// pass, it would go on to empty a successor. Its timer for a name even outlives
// the namespace that set it.
type controllerTimer struct {
	audit *audit.Log

	mu    sync.Mutex
	wakes []wake
}

type wake struct {
	namespace string
	at        time.Time
}

// saw notes an event of a terminating namespace, which sets the controller's timer unless one is running.
func (c *controllerTimer) saw(namespace string, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wakes = slices.DeleteFunc(c.wakes, func(w wake) bool { return now.Sub(w.at) > blindPass })
	if !slices.ContainsFunc(c.wakes, func(w wake) bool { return w.namespace == namespace && w.at.Sub(now) > wakeMargin }) {
		c.wakes = append(c.wakes, wake{namespace: namespace, at: now.Add(controllerDelay)})
	}
}

// busy reports whether a pass is under way or about to begin.
func (c *controllerTimer) busy(namespace string, now time.Time) bool {
	after := blindPass
	if c.audit != nil {
		if c.audit.Sweeping(namespace) {
			return true
		}
		after = wakeMargin
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.wakes, func(w wake) bool {
		return w.namespace == namespace && now.After(w.at.Add(-wakeMargin)) && now.Before(w.at.Add(after))
	})
}
