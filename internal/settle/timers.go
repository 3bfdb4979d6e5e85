package settle

import (
	"fmt"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/track"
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
	moved := track.Latest(w.began, w.worked)
	for _, item := range w.items {
		if !routine(item) {
			moved = track.Latest(moved, item.Changed)
		}
	}
	return moved
}

func beating(item operator.Item) bool {
	if item.Fired.Retry {
		return item.Beats() > mostRetries
	}
	return item.Beats() > mostBeats
}

// routine reports whether an item's last change is of a kind that goes on for ever.
func routine(item operator.Item) bool {
	return item.Changed.Equal(item.TimedChange) && (beating(item) || isLong(item.Fired) && !item.Timed.Before(item.Fired.Due))
}

func isLong(timer track.Timer) bool { return !timer.Retry && timer.Delay > activity.Horizon }

// failing reports whether an item's last reconcile has failed, will be retried, and should not have failed.
func failing(item operator.Item) bool {
	return item.Failure != nil && !item.Failure.Terminal() && !item.Expected(item.Failure)
}

// polling reports whether an item's timers have been given their chance since things became calm.
func (w *wait) polling(item operator.Item) bool {
	return w.isCalm && w.ranSinceCalm(item) && (beating(item) || time.Since(w.calm) >= pollTime)
}

func (w *wait) ranSinceCalm(item operator.Item) bool { return item.Finished.After(w.calm) }

// timers says which reconcile is still to be waited for, although no event has queued it, or returns "".
// since is when the cluster was last looked at.
func (w *wait) timers(since time.Time) (pending string) {
	if !w.minds {
		return ""
	}
	for _, item := range w.items {
		// The cause of a failure may be gone, so a back-off is cut short.
		if timer := item.Queue.Timer; timer != nil && (timer.Retry && !w.ranSinceCalm(item) || failing(item) && time.Since(item.Ended) > longestBackOff) {
			item.Fire()
		}
		if w.awaits(item, since) {
			pending = fmt.Sprintf("%s keeps coming back to %s", item.Controller(), item.Object())
		}
	}
	return pending
}

func (w *wait) awaits(item operator.Item, since time.Time) bool {
	timer := item.Queue.Timer
	switch {
	case failing(item) && item.Queue != track.State{}:
		return true
	// With enough polls, one is always running.
	case w.polling(item):
		return false
	case item.Queue.Queued, item.Queue.Running, item.Ended.After(since):
		return true
	case timer == nil:
		return false
	case timer.Retry && !w.ranSinceCalm(item):
		return true
	case time.Until(timer.Due) > activity.Horizon:
		return false
	// With enough long timers, another is always about to go off.
	case isLong(*timer):
		return time.Since(w.calm) < activity.Horizon
	default:
		return !beating(item) || !timer.Retry && timer.Delay < operator.SlowTimer
	}
}
