package kcm

import (
	"context"
	"errors"
	"sync"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// launchAttempts is how many times in a row a process may exit before it is ready.
const launchAttempts = 3

var (
	errStopped     = errors.New("the controller manager has been stopped")
	errPausedAgain = errors.New("the garbage collector was paused again before it was ready")
)

// A supervisor keeps one process running. A run has always ended before the next
// begins, because two collectors that overlap delete what should be orphaned.
type supervisor struct {
	mu sync.Mutex
	// changed is closed, and replaced, whenever a field below changes.
	changed chan struct{}
	// interrupt ends the current run, or the current pause.
	interrupt                                  context.CancelFunc
	running, ready, hasWorked, paused, stopped bool
	stall, death                               error
}

func newSupervisor() *supervisor {
	return &supervisor{changed: make(chan struct{}), interrupt: func() {}}
}

func (s *supervisor) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change()
	close(s.changed)
	s.changed = make(chan struct{})
}

// await calls settled, with s.mu held, after each change until it is true or fails.
func (s *supervisor) await(ctx context.Context, settled func() (bool, error)) error {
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

// supervise calls run again each time that it is interrupted, until lifetime ends
// or the process dies. run returns nil if it ended because its context did.
func (s *supervisor) supervise(lifetime context.Context, run func(context.Context) error, retrying func(error)) (death error) {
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
			s.running, s.ready, s.stall = false, false, nil
		})
		if err == nil {
			earlyExits = 0
			continue
		}
		// Being killed during a restart is as much a death as at any other time.
		var exit process.ExitError
		if earlyExits++; wasReady || earlyExits == launchAttempts || !errors.As(err, &exit) || exit.Signaled && hasWorked {
			return err
		}
		retrying(err)
	}
	return nil
}

// setReady and setStall take the run's context, so that an interrupted run cannot speak for the next.
func (s *supervisor) setReady(run context.Context) {
	s.update(func() { s.ready, s.hasWorked = run.Err() == nil, true })
}

func (s *supervisor) setStall(run context.Context, stall error) {
	s.update(func() {
		if run.Err() == nil {
			s.stall = stall
		}
	})
}

func (s *supervisor) restart() { s.update(s.endRun) }

// endRun needs s.mu.
func (s *supervisor) endRun() {
	s.ready, s.stall = false, nil
	s.interrupt()
}

// awaitReady waits until the process works, or cannot.
func (s *supervisor) awaitReady(ctx context.Context) error {
	return s.await(ctx, func() (bool, error) {
		switch {
		case s.death != nil:
			return false, s.death
		case s.stopped:
			return false, errStopped
		case s.paused:
			return false, errPausedAgain
		default:
			return s.ready, s.stall
		}
	})
}

// pause returns once the process has ended.
func (s *supervisor) pause() error {
	s.update(func() {
		s.paused = true
		s.endRun()
	})
	return s.await(context.Background(), func() (bool, error) { return !s.running || !s.paused, s.death })
}

// resume also tries again after a stall, because the caller may just have cured it.
func (s *supervisor) resume() {
	s.update(func() {
		if s.paused || s.stall != nil {
			s.paused = false
			s.endRun()
		}
	})
}

func (s *supervisor) status() controllers.Status {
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
