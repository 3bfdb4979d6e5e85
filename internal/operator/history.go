package operator

import (
	"errors"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	// SlowTimer is the shortest timer that may go on for ever while its reconciles change things. That
	// is a heartbeat. With a shorter timer, it is a hot loop.
	SlowTimer = time.Second
	// LoopGap is the longest rest within a Loop.
	LoopGap = 1500 * time.Millisecond
)

// A History is what has become of one request of one controller.
type History struct {
	// Began and Ended are those of the last reconcile. Began is the later while that runs.
	Began, Ended time.Time
	// Finished is when the last reconcile that has ended began.
	Finished time.Time
	// Prompted is when an event last began a reconcile, and Timed when a timer did. Fired is that timer.
	Prompted, Timed time.Time
	Fired           track.Timer
	// Changed is when a reconcile last changed something, and TimedChange when a timer's did.
	Changed, TimedChange time.Time

	Result reconcile.Result
	// Failure is set if the last reconcile failed. Cured is an earlier one that was more than a lost
	// race, and Panic is the last panic.
	Failure, Cured, Panic *Failure
	Loop                  Loop

	// beats counts the timers in a row, before the last, that led to a change.
	beats int
}

// Beats returns how many slow timers, or how many retries, have each led to a change in a row.
func (h History) Beats() int {
	if !isBeat(&h.Fired) || h.Changed.Before(h.Timed) && h.Ended.After(h.Timed) {
		return 0
	}
	return h.beats + 1
}

func isBeat(timer *track.Timer) bool {
	return timer != nil && (timer.Retry || timer.Delay >= SlowTimer)
}

// onTimer reports whether a timer began the last reconcile.
func (h History) onTimer() bool { return h.Timed.Equal(h.Began) }

// A Loop is a series of reconciles that follow one another without a rest.
type Loop struct {
	Since, Last time.Time
	// Runs counts them, and Writing those that changed more than a status.
	Runs, Writing int
	// Queued is how long they have waited for a worker, in all.
	Queued time.Duration
}

// A Failure is the error of a reconcile. It is never changed.
type Failure struct {
	Err error
	// Frames is set for a panic, and holds the operator's own.
	Frames []string
	// Count is how many reconciles in a row have failed, from Since until At. Writing counts those of
	// them that changed more than a status.
	Count, Writing int
	Since, At      time.Time
	// Refused is set if the reconcile met one of the test's refusals.
	Refused bool
}

// Terminal reports whether the reconcile is not retried.
func (f *Failure) Terminal() bool { return errors.Is(f.Err, reconcile.TerminalError(nil)) }

// LostRace reports whether the failure is one that every operator meets, because its cache lags.
func (f *Failure) LostRace() bool {
	const mostTries = 5
	return f.Count <= mostTries && (apierrors.IsConflict(f.Err) || apierrors.IsAlreadyExists(f.Err) || apierrors.IsNotFound(f.Err))
}

// after returns f as the next in a row after previous, which may be nil.
func (f Failure) after(previous *Failure) *Failure {
	f.Count = 1
	if previous != nil {
		f.Count, f.Writing, f.Since = previous.Count+1, previous.Writing+f.Writing, previous.Since
	}
	return &f
}

func (h *History) begin(cause track.Cause, now time.Time) {
	fired := cause.Timer
	if rest := cause.At.Sub(h.Loop.Last); rest > LoopGap || isBeat(fired) && rest > SlowTimer/2 {
		h.Loop = Loop{Since: cause.At}
	}
	if fired == nil || !isBeat(fired) && h.Changed.After(h.Timed) {
		h.Loop.Runs++
		h.Loop.Last = now
		h.Loop.Queued += now.Sub(track.Latest(cause.At, h.Ended))
	}
	h.Began = now
	if fired == nil {
		h.Prompted = now
		return
	}
	h.beats = h.Beats()
	// A long timer that the test fires says nothing of how the operator behaves.
	if fired.Retry != h.Fired.Retry || !fired.Retry && now.Before(fired.Due) {
		h.beats = 0
	}
	h.Timed, h.Fired = now, *fired
}

func (h *History) noteChange() {
	h.Changed = time.Now()
	if h.onTimer() {
		h.TimedChange = h.Changed
	}
}

// end notes the end of a reconcile. outcome has no Err if that succeeded.
func (h *History) end(result reconcile.Result, outcome Failure) {
	outcome.Since, outcome.At = h.Began, time.Now()
	h.Finished, h.Ended, h.Result = h.Began, outcome.At, result
	if h.Loop.Last.Equal(h.Began) {
		h.Loop.Last = h.Ended
	}
	h.Loop.Writing += outcome.Writing
	// A few quick reconciles and one slow one are no loop.
	if took := h.Ended.Sub(h.Began); took > LoopGap && took > h.Began.Sub(h.Loop.Since) {
		h.Loop.Runs = 1
	}
	if outcome.Frames != nil {
		h.Panic = outcome.after(h.Panic)
	}
	if outcome.Err != nil {
		h.Failure = outcome.after(h.Failure)
		return
	}
	if h.Failure != nil && !h.Failure.LostRace() {
		h.Cured = h.Failure
	}
	h.Failure = nil
	if result.IsZero() {
		h.beats = 0
	}
}
