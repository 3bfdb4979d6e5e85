package kcmenv

import (
	"context"
	"sync"
)

// allocating guards the lazy allocation of each Environment's and ControllerManager's
// private state. That state is behind a pointer so that, as in envtest, the struct may be
// copied before it is started.
var allocating sync.Mutex

func allocate[T lifecycle | managerLifecycle](state **T) *T {
	allocating.Lock()
	defer allocating.Unlock()
	if *state == nil {
		*state = new(T)
	}
	return *state
}

// A gate lets only one Start or Stop run at a time, and lets a Stop cancel a Start that is in
// progress. busy is held for the whole of a Start or Stop, and mu only briefly, to access fields.
type gate struct {
	busy sync.Mutex

	mu          sync.Mutex
	cancelStart context.CancelFunc
}

func (g *gate) locked(do func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	do()
}

func (g *gate) enterStart(ctx context.Context) (_ context.Context, leave func()) {
	g.busy.Lock()
	ctx, cancel := context.WithCancel(ctx)
	g.locked(func() { g.cancelStart = cancel })
	return ctx, func() {
		cancel()
		g.busy.Unlock()
	}
}

func (g *gate) enterStop() (leave func()) {
	g.locked(func() {
		if g.cancelStart != nil {
			g.cancelStart()
		}
	})
	g.busy.Lock()
	return g.busy.Unlock
}
