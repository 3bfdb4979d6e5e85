package backend

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// A pause stands for one holder's wish that the garbage collector be paused. It has a field so that
// each has an address of its own.
type pause struct{ _ byte }

// pauseFor pauses the garbage collector until each holder's pause has ended.
func (c *Controllers) pauseFor(holder *pause) error {
	c.pauseMu.Lock()
	defer c.pauseMu.Unlock()
	_, manager := c.now()
	if manager == nil {
		return ErrNoManager
	}
	if err := manager.PauseCollector(); err != nil {
		return err
	}
	c.pauses = c.pauses.Union(sets.New(holder))
	return nil
}

// endPause ends a holder's pause, if it has one. It reports whether that resumed the garbage collector.
func (c *Controllers) endPause(holder *pause) (resumed bool) {
	c.pauseMu.Lock()
	defer c.pauseMu.Unlock()
	_, manager := c.now()
	if !c.pauses.Has(holder) || c.pauses.Delete(holder).Len() > 0 || manager == nil {
		return false
	}
	return manager.ResumeCollector() == nil
}

// resume ends every pause, and returns once the garbage collector works.
func (c *Controllers) resume(ctx context.Context) error {
	_, manager := c.now()
	if manager == nil {
		return ErrNoManager
	}
	c.pauseMu.Lock()
	clear(c.pauses)
	err := manager.ResumeCollector()
	c.pauseMu.Unlock()
	if err != nil {
		return err
	}
	return manager.AwaitCollector(ctx)
}

// HoldCollector keeps the garbage collector from acting until release is called. A pause that a test
// has asked for outlasts that.
func (c *Controllers) HoldCollector() (release func(context.Context) error, _ error) {
	holder := new(pause)
	_, manager := c.now()
	if state := c.Status(controllers.GarbageCollector).State; manager != nil && state != controllers.Off && state != controllers.Dead {
		if err := c.pauseFor(holder); err != nil {
			return nil, err
		}
	}
	return func(ctx context.Context) error {
		if !c.endPause(holder) {
			return nil
		}
		return manager.AwaitCollector(ctx)
	}, nil
}
