package report

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A Failure makes the report on a test. A test's cleanup comes after its own tear-down, which removes
// the evidence and causes trouble of its own. So the report is gathered when the test first uses the
// cluster after it has failed, before that request is sent.
type Failure struct {
	Window
	limit    func() (context.Context, context.CancelFunc)
	unhook   func()
	snapshot atomic.Pointer[snapshot]
}

type snapshot struct {
	found Report
	at    time.Time
}

// AwaitFailure must be called on the test's goroutine, and so is failed. limit bounds the gathering.
func (w Window) AwaitFailure(failed func() bool, limit func() (context.Context, context.CancelFunc)) *Failure {
	f := &Failure{Window: w, limit: limit}
	f.unhook = w.Hooks.Add(func(panicking bool) {
		if panicking || failed() {
			f.take()
		} else {
			f.snapshot.Store(nil) // A window can last for several specs, and the one that failed has ended.
		}
	})
	return f
}

func (f *Failure) take() *snapshot {
	if taken := f.snapshot.Load(); taken != nil {
		return taken
	}
	ctx, cancel := f.limit()
	defer cancel()
	taken := &snapshot{found: f.gather(ctx), at: time.Now()}
	f.snapshot.Store(taken)
	return taken
}

// Close stops waiting for the failure, and reports whether it has been seen.
func (f *Failure) Close() (seen bool) {
	f.unhook()
	return f.snapshot.Load() != nil
}

// Report returns what had happened when the test failed, or "" if all of it has already been
// reported. current is the test that the report is printed for.
func (f *Failure) Report(current scope.Test) string {
	taken := f.take()
	if f.test.Alone {
		return f.print(taken.found, current)
	}
	// Unlike a spec, a Go test can go on after it has failed, and fail for another reason.
	later := f.Window
	later.opened = taken.at
	f.Record.CatchUp()
	routine := func(e Entry) bool { return e.Topic != Habits && e.Topic != Missed }
	since := slices.Concat(entries(Broken, later.failures(false)...), later.denials(), slices.DeleteFunc(later.recorded(nil), routine))
	return f.print(slices.Concat(taken.found, since.with(Afterwards)), current)
}
