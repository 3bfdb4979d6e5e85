// Package supervisor keeps a [Component] of the control plane running through restarts and pauses,
// and tracks whether it is ready. A "run" is one launch of its process, until that ends.
package supervisor

import (
	"context"
	"errors"
	"sync"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// LaunchAttempts is how many runs in a row may exit before becoming ready. After that many, the
// process counts as dead.
const LaunchAttempts = 3

// AwaitReady returns these errors when it gives up on a process that has not died.
var (
	ErrStopped     = errors.New("the controller manager has been stopped")
	ErrPausedAgain = errors.New("the garbage collector was paused again before it was ready")
)

// A Supervisor keeps one process running. Each run ends before the next begins. If two garbage
// collectors overlapped, the older one would delete objects that should be orphaned.
type Supervisor struct {
	mu sync.Mutex
	// changed is closed, and replaced, whenever a field below changes.
	changed chan struct{}
	// interrupt ends the current run, or the current pause.
	interrupt                                  context.CancelFunc
	running, ready, hasWorked, paused, stopped bool
	// ending is set from when a run is interrupted until it has ended.
	ending       bool
	stall, death error
}

// New returns a Supervisor whose process has not run yet.
func New() *Supervisor {
	return &Supervisor{changed: make(chan struct{}), interrupt: func() {}}
}

func (s *Supervisor) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.changed)
	s.changed = make(chan struct{})
}

// await calls settled now and after each change, with s.mu held, until it returns true or an error.
func (s *Supervisor) await(ctx context.Context, settled func() (bool, error)) error {
	for {
		s.mu.Lock()
		done, err := settled()
		changed := s.changed
		s.mu.Unlock()
		if done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Supervise calls run, and calls it again after each restart or pause, until lifetime ends or the
// process dies. run must return nil if it ended because its context did.
func (s *Supervisor) Supervise(lifetime context.Context, run func(context.Context) error, retrying func(error)) (death error) {
	defer s.update(func() { s.stopped, s.death = true, death })
	for earlyExits := 0; lifetime.Err() == nil; {
		ctx, interrupt := context.WithCancel(lifetime)
		var paused, wasReady, hasWorked bool
		s.update(func() { paused, s.running, s.interrupt = s.paused, !s.paused, interrupt })
		var err error
		if paused {
			<-ctx.Done()
		} else {
			err = run(ctx)
		}
		interrupt()
		s.update(func() {
			wasReady, hasWorked = s.ready, s.hasWorked
			s.running, s.ending, s.ready, s.stall = false, false, false, nil
		})
		if err == nil {
			earlyExits = 0
			continue
		}
		// Only an exit during start-up is retried. If the process has worked before and a signal
		// kills it while it restarts, that is a death as at any other time.
		var exit process.ExitError
		if earlyExits++; wasReady || earlyExits == LaunchAttempts || !errors.As(err, &exit) || exit.Signaled && hasWorked {
			return err
		}
		retrying(err)
	}
	return nil
}

// SetReady notes that the process works. It takes the run's context, so that a late call from an
// interrupted run cannot mark the next run as ready.
func (s *Supervisor) SetReady(run context.Context) {
	s.update(func() { s.ready, s.hasWorked = run.Err() == nil, true })
}

// SetStall notes why the process, though it runs, cannot do its work.
func (s *Supervisor) SetStall(run context.Context, stall error) {
	s.update(func() {
		if run.Err() == nil {
			s.stall = stall
		}
	})
}

// Restart ends the current run, so that another begins.
func (s *Supervisor) Restart() { s.update(s.endRun) }

// RestartIf calls Restart if wanted returns true. The state that is passed to wanted cannot
// change until it returns.
func (s *Supervisor) RestartIf(wanted func(ready, paused bool) bool) {
	s.update(func() {
		if wanted(s.ready, s.paused) {
			s.endRun()
		}
	})
}

// endRun interrupts the current run or pause. The caller must hold s.mu.
func (s *Supervisor) endRun() {
	s.ending, s.ready, s.stall = s.running, false, nil
	s.interrupt()
}

// AwaitInterrupted waits until the run that was last interrupted has ended, or ctx has.
func (s *Supervisor) AwaitInterrupted(ctx context.Context) {
	_ = s.await(ctx, func() (bool, error) { return !s.ending, nil }) // The caller looks at ctx.
}

// AwaitReady waits until the process works. It returns an error if the process is dead,
// stopped, paused or stalled.
func (s *Supervisor) AwaitReady(ctx context.Context) error {
	return s.await(ctx, func() (bool, error) {
		switch {
		case s.death != nil:
			return false, s.death
		case s.stopped:
			return false, ErrStopped
		case s.paused:
			return false, ErrPausedAgain
		default:
			return s.ready, s.stall
		}
	})
}

// Pause ends the process and keeps it down until Resume. It returns once the process has ended.
func (s *Supervisor) Pause() error {
	s.update(func() {
		s.paused = true
		s.endRun()
	})
	return s.await(context.Background(), func() (bool, error) { return !s.running || !s.paused, s.death })
}

// Resume ends a pause. It also restarts a stalled process, because the caller may just have fixed
// the cause of the stall.
func (s *Supervisor) Resume() {
	s.update(func() {
		if s.paused || s.stall != nil {
			s.paused = false
			s.endRun()
		}
	})
}

// Death returns why the process died, or nil if it has not. An exit that is retried is not a death.
func (s *Supervisor) Death() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.death
}

// Status tells what the process is doing.
func (s *Supervisor) Status() controllers.Status {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.death != nil:
		return controllers.Status{State: controllers.Dead, Cause: s.death}
	case s.paused:
		return controllers.Status{State: controllers.Paused}
	case s.stall != nil:
		return controllers.Status{State: controllers.Stalled, Cause: s.stall}
	case !s.ready:
		return controllers.Status{State: controllers.Starting}
	default:
		return controllers.Status{State: controllers.Working}
	}
}
