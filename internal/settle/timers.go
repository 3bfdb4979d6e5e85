package settle

import (
	"fmt"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/operator"
)

const (
	// pollTime is how long a reconcile's timers must have changed nothing for it to count as polling.
	pollTime = time.Second
	// mostBeats is how many slow timers in a row may each change something, as steps do. After that
	// many, the reconcile counts as a heartbeat, which never ends.
	mostBeats = 4
	// mostRetries replaces it for back-offs, which are not waited for, and so cost little.
	mostRetries = 25
	// longestBackOff is how long a failed reconcile is left to back off before it is retried.
	longestBackOff = time.Second
)

// moved returns when something last happened that a waiting reconcile may be waiting for.
func (w *wait) moved() time.Time {
	moved := latest(w.began, w.worked)
	for _, item := range w.items {
		if !beating(item) {
			moved = latest(moved, item.Changed)
		}
	}
	return moved
}

func latest(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

func beating(item operator.Item) bool {
	if item.Retried {
		return item.Beats() > mostRetries
	}
	return item.Beats() > mostBeats
}

// failing reports whether an item's last reconcile has failed, will be retried, and should not have failed.
func failing(item operator.Item) bool {
	return item.Failure != nil && !item.Failure.Terminal() && !item.Expected(item.Failure)
}

// busy reports whether an item is queued or running. That does not count for a poll, since
// with enough of those, one is always running.
func (w *wait) busy(item operator.Item) bool {
	if !item.Queue.Queued && !item.Queue.Running {
		return false
	}
	return item.Queue.Prompted || failing(item) || !w.polling(item)
}

// polling reports whether an item's timers have been given their chance since things became calm.
func (w *wait) polling(item operator.Item) bool {
	return w.isCalm && w.ranSinceCalm(item) && (beating(item) || time.Since(w.calm) >= pollTime)
}

func (w *wait) ranSinceCalm(item operator.Item) bool { return item.Finished.After(w.calm) }

// timers says which reconcile is still to be waited for, although it is not queued, or returns "". It
// cuts back-offs short, because the cause of a failure may be gone.
func (w *wait) timers() (pending string) {
	if !w.minds {
		return ""
	}
	for _, item := range w.items {
		timer := item.Queue.Timer
		switch {
		case timer == nil:
			continue
		case timer.Retry && !w.ranSinceCalm(item), failing(item) && time.Since(item.Ended) > longestBackOff:
			item.Fire()
		case failing(item):
		case time.Until(timer.Due) > activity.Horizon, beating(item), w.polling(item):
			continue
		// With enough long timers, another is always about to go off.
		case time.Since(w.calm) > 2*activity.Horizon:
			continue
		}
		pending = fmt.Sprintf("%s is about to reconcile %s again", item.Controller(), item.Object())
	}
	return pending
}
