package kcm

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A fakeRun stands for a process. It goes on until the test ends it, even when
// interrupted, so that a test can look at the time in between.
type fakeRun struct {
	interrupted  <-chan struct{}
	becomeReady  func()
	reportsStall func(error)
	end          chan error
}

// A rig is a collector whose processes are fakeRuns.
type rig struct {
	*collector
	t       *testing.T
	runs    chan fakeRun
	logged  kit.Buffer
	stop    context.CancelFunc
	outcome chan error
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, runs: make(chan fakeRun, 100), outcome: make(chan error, 1)}
	r.collector = newCollector(Options{Logger: r.logged.Logger(), Establisher: &Establisher{}}, &program{Component: &supervisor.Component{Supervisor: supervisor.New()}}, &progress{})
	lifetime, stop := context.WithCancel(t.Context())
	r.stop = stop
	var alive atomic.Int32
	go func() {
		r.outcome <- r.Supervise(lifetime, func(ctx context.Context) error {
			if alive.Add(1) > 1 {
				t.Error("two runs overlap")
			}
			defer alive.Add(-1)
			run := fakeRun{
				interrupted: ctx.Done(), end: make(chan error),
				becomeReady: func() { r.SetReady(ctx) }, reportsStall: func(err error) { r.SetStall(ctx, err) },
			}
			r.runs <- run
			select {
			case err := <-run.end:
				return err
			case <-t.Context().Done():
				return nil
			}
		}, func(err error) { fmt.Fprintln(&r.logged, "retrying:", err) })
	}()
	return r
}

func (r *rig) next() (run fakeRun) {
	r.t.Helper()
	kit.Eventually(r.t, func() error { return kit.Unless(len(r.runs) > 0, "no run has begun") })
	return <-r.runs
}

func (r *rig) wantState(want controllers.State) {
	r.t.Helper()
	if got := r.Status(); got.State != want {
		r.t.Fatalf("it %s, but should be in state %d", got, want)
	}
}

func (r *rig) wantInterrupted(run fakeRun, want bool) {
	r.t.Helper()
	got := false
	select {
	case <-run.interrupted:
		got = true
	default:
	}
	if got != want {
		r.t.Fatalf("interrupted is %t, want %t", got, want)
	}
}

func TestABurstOfCRDsCostsOneRestart(t *testing.T) {
	r := newRig(t)
	first := r.next()
	first.becomeReady()
	kit.Must(t, r.AwaitReady(t.Context()))
	for range 20 {
		r.crdChanged(false)
	}
	r.wantInterrupted(first, true)
	// The old process does not know the new kinds, whatever it logs now.
	first.becomeReady()
	r.wantState(controllers.Starting)
	first.end <- nil

	second := r.next()
	r.wantInterrupted(second, false)
	second.becomeReady()
	r.wantState(controllers.Working)
}

func TestARemovedCRDRestartsOnlyACollectorThatIsStarting(t *testing.T) {
	r := newRig(t)
	starting := r.next()
	r.crdChanged(true)
	r.wantInterrupted(starting, true)
	starting.end <- nil

	working := r.next()
	working.becomeReady()
	r.crdChanged(true)
	r.wantInterrupted(working, false)
	r.wantState(controllers.Working)
}

func TestALongSuspensionIsLogged(t *testing.T) {
	r := newRig(t)
	r.crdChanged(false)
	r.crdChanged(false)
	if r.logged.String() != "" {
		t.Errorf("logged at once: %s", &r.logged)
	}
	r.downSince = time.Now().Add(-2 * longSuspension)
	r.crdChanged(false)
	kit.WantText(t, r.logged.String(), "suspended")
}

func TestPauseWaitsForTheProcessAndOutlastsRestarts(t *testing.T) {
	r := newRig(t)
	run, paused := r.next(), make(chan error, 1)
	run.becomeReady()
	go func() { paused <- r.Pause() }()
	<-run.interrupted
	if len(paused) > 0 {
		t.Fatal("pause returned while the process ran")
	}
	run.end <- nil
	kit.Must(t, <-paused)

	r.crdChanged(false)
	r.Restart()
	kit.Must(t, r.Pause())
	r.wantState(controllers.Paused)
	if err := r.AwaitReady(t.Context()); !errors.Is(err, supervisor.ErrPausedAgain) || len(r.runs) > 0 {
		t.Fatalf("got %v and %d runs while paused", err, len(r.runs))
	}
	r.Resume()
	run = r.next()
	run.becomeReady()
	r.Resume()
	r.wantInterrupted(run, false)
	kit.Must(t, r.AwaitReady(t.Context()))
}

func TestResumeTriesAgainAfterAStall(t *testing.T) {
	r := newRig(t)
	run, stall := r.next(), errors.New("the webhook is down")
	run.reportsStall(stall)
	r.wantState(controllers.Stalled)
	if err := r.AwaitReady(t.Context()); !errors.Is(err, stall) {
		t.Fatalf("got %v, want the stall", err)
	}
	r.Resume()
	r.wantInterrupted(run, true)
	run.reportsStall(stall)
	r.wantState(controllers.Starting)
}

func TestWhichExitsAreDeaths(t *testing.T) {
	for name, test := range map[string]struct {
		ready bool
		err   error
		runs  int
	}{
		"an exit after readiness":  {true, process.ExitError{}, 1},
		"an exit before readiness": {false, process.ExitError{}, supervisor.LaunchAttempts},
		"a skipped controller":     {false, errors.New("skipped"), 1},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			for range test.runs {
				run := r.next()
				if test.ready {
					run.becomeReady()
				}
				run.end <- test.err
			}
			kit.Eventually(t, func() error { return kit.Unless(len(r.outcome) > 0, "the supervisor goes on") })
			r.wantState(controllers.Dead)
			for _, err := range []error{<-r.outcome, r.AwaitReady(t.Context()), r.Pause()} {
				if !errors.Is(err, test.err) {
					t.Errorf("got %v, want %v", err, test.err)
				}
			}
		})
	}
}

func TestBeingKilledIsRetriedOnlyDuringTheFirstStart(t *testing.T) {
	r, killed := newRig(t), process.ExitError{Signaled: true}
	r.next().end <- killed
	run := r.next()
	kit.WantText(t, r.logged.String(), "retrying")
	run.becomeReady()
	r.crdChanged(false)
	run.end <- nil
	r.next().end <- killed
	kit.Eventually(t, func() error { return kit.Unless(len(r.outcome) > 0, "the supervisor goes on") })
	r.wantState(controllers.Dead)
}

func TestAStopIsNoDeathAndEndsTheWait(t *testing.T) {
	r := newRig(t)
	run := r.next()
	r.stop()
	r.wantInterrupted(run, true)
	run.end <- nil
	kit.Must(t, <-r.outcome)
	if err := r.AwaitReady(t.Context()); !errors.Is(err, supervisor.ErrStopped) {
		t.Errorf("got %v, want to hear of the stop", err)
	}
}
