package kcmenv

import (
	"context"
	"sync"
)

// allocating guards the first use of each value's state. The state is behind a
// pointer so that, as in envtest, a value may be copied before it is started.
var allocating sync.Mutex

func allocate[T lifecycle | managerLifecycle](state **T) *T {
	allocating.Lock()
	defer allocating.Unlock()
	if *state == nil {
		*state = new(T)
	}
	return *state
}

// A gate lets one Start or Stop run at a time, and lets a Stop cut a Start short.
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
