package interrupt

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/settle"
)

const (
	// The timers are fired up to mostRounds times, until quietRounds in a row have changed nothing.
	mostRounds, quietRounds = 10, 2
	// lastWords is how long a scenario is given to return once the time is up.
	lastWords = time.Second

	assertionFails = "an assertion of the scenario's fails"
)

// playScenario gives the scenario a goroutine of its own, because a failed assertion ends that.
func (r *run) playScenario() {
	failedBefore := r.T.Failed()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		returned := false
		defer func() {
			value := recover()
			switch {
			// Ginkgo fails by panicking, and the testing package by ending the goroutine.
			case value != nil && !strings.Contains(fmt.Sprintf("%T", value), "Ginkgo"):
				frames := caller.PanicFrames("/internal/interrupt.")
				r.fail(&trouble{text: strings.Join(slices.Insert(frames, 0, printable.Line(fmt.Sprint("the scenario panics: ", value))), "\n  ")})
			case !returned:
				r.fail(&trouble{text: assertionFails})
			case !failedBefore && r.T.Failed():
				r.fail(&trouble{text: assertionFails, soft: true})
			}
		}()
		r.locked(func() { r.goroutine = caller.Goroutine() })
		r.Scenario(r.namespace)
		returned = true
	}()
	select {
	case <-ended:
		return
	case <-r.playing.Done():
	}
	select {
	case <-ended:
	case <-time.After(lastWords):
	}
}

// scenarioRun returns the run whose scenario is calling, or nil.
func scenarioRun(o *operator.Operator) *run {
	if r, _ := o.Tap().(*run); r != nil && r.inScenario() {
		return r
	}
	return nil
}

func (r *run) scenarioGoroutine() (goroutine string) {
	r.locked(func() { goroutine = r.goroutine })
	return goroutine
}

func (r *run) inScenario() bool {
	goroutine := r.scenarioGoroutine()
	return goroutine != "" && caller.Within(goroutine)
}

// Await is how a test waits. In a scenario, a wait also ends a step. If it fails there, it ends the
// scenario as Fatalf would, but makes a finding of that and leaves the test alone.
func Await(ctx context.Context, subject settle.Subject, wait Wait) error {
	r := scenarioRun(subject.Operator)
	if r == nil {
		return wait(subject, ctx)
	}
	r.proceed(wait)
	if r.operatorFailed() {
		if caller.Goroutine() == r.scenarioGoroutine() {
			runtime.Goexit()
		}
		return errors.New("the operator does not settle; the report of kcmtest.Interrupt says why")
	}
	r.locked(func() {
		// A scenario that has outlasted the deadline no longer counts.
		if r.step > afterwards {
			r.step++
		}
	})
	return nil
}

// Touch must be called before kcmenv itself writes an object for a test, in case that is a scenario.
func Touch(ctx context.Context, o *operator.Operator, object kube.Object) {
	if r := scenarioRun(o); r != nil {
		// Without its earlier state the object is left alone, and the write is about to report the cause.
		_, _ = r.journal.note(ctx, object, "", true)
	}
}

// await waits. If the operator has met the fault meanwhile, then the timers get their chance to repair that.
func (r *run) await(wait Wait) error {
	r.settling.Lock()
	defer r.settling.Unlock()
	if err := settleWithin(r.playing, r.subject(), wait); err != nil {
		return err
	}
	var due bool
	r.locked(func() { due, r.repaired = r.placed && !r.repaired, r.placed })
	if !due {
		return nil
	}
	return settleWithin(r.playing, r.subject(), r.fireTimers)
}

// fireTimers runs the reconciles that wait for a longer time than Settle does.
func (r *run) fireTimers(subject settle.Subject, ctx context.Context) error { //nolint:revive // It is a Wait.
	for round, quiet := 0, 0; round < mostRounds && quiet < quietRounds; round++ {
		waiting := slices.DeleteFunc(r.operator.Items(r.operator.Managers(r.Test), subject.Covers), func(item operator.Item) bool {
			return item.Queue.Timer == nil || item.Queue.Timer.Retry || item.Queue.Timer.Delay <= activity.Horizon
		})
		if len(waiting) == 0 {
			return nil
		}
		before := r.writeCount()
		for _, item := range waiting {
			item.Fire()
		}
		if err := subject.Settle(ctx); err != nil {
			return err
		}
		quiet++
		if r.writeCount() > before {
			quiet = 0
		}
	}
	return nil
}

func (r *run) writeCount() (count int) {
	r.locked(func() { count = len(r.writes) })
	return count
}
