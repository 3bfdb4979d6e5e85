package kcm

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	// quietAfterCRD lets a burst of CRDs cost one restart.
	quietAfterCRD = 50 * time.Millisecond
	// conversionCheck is how often kinds behind a conversion webhook are looked at.
	conversionCheck = 500 * time.Millisecond
	// longSuspension is how long CRDs may keep the collector down before that is logged.
	longSuspension = 3 * time.Second
)

// A collector keeps the garbage collector's process in step with the CRDs.
// One goroutine runs one process at a time, because an old and a new one that
// overlap delete what should be orphaned.
type collector struct {
	options   Options
	selection controllers.Selection
	command   process.Command
	crds      *crds

	mu sync.Mutex
	// interrupt ends the current run, or the current pause.
	interrupt context.CancelFunc
	running   bool
	paused    bool
	ready     bool
	stall     error
	death     error
	stopped   bool
	// downSince is when a stream of CRDs began to keep the collector down.
	downSince time.Time
}

func newCollector(options Options, selection controllers.Selection, command process.Command) *collector {
	return &collector{options: options, selection: selection, command: command, crds: newCRDs()}
}

func (c *collector) locked(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
}

// crdChanged restarts the collector for a new or changed kind. For a removed
// kind it does so only if the collector is still starting, and would wait 30 s
// for that kind. One that runs must stay, to collect the removed objects' children.
func (c *collector) crdChanged(removed bool) {
	c.locked(func() {
		switch {
		case removed && c.ready:
			return
		case c.ready || c.paused || c.downSince.IsZero():
			c.downSince = time.Now()
		case time.Since(c.downSince) > longSuspension:
			c.downSince = time.Now()
			c.options.Logger.Info("garbage collection is suspended for as long as CRDs keep coming and going")
		}
		c.endRun()
	})
}

// endRun needs c.mu.
func (c *collector) endRun() {
	c.ready, c.stall = false, nil
	if c.interrupt != nil {
		c.interrupt()
	}
}

func (c *collector) supervise(lifetime context.Context) {
	defer c.locked(func() { c.stopped = true })
	for first := true; lifetime.Err() == nil; first = false {
		ctx, interrupt := context.WithCancel(lifetime)
		var paused bool
		c.locked(func() { paused, c.running, c.interrupt = c.paused, !c.paused, interrupt })
		var err error
		if paused {
			<-ctx.Done()
		} else if first || sleep(ctx, quietAfterCRD) {
			err = c.run(ctx)
		}
		interrupt()
		c.locked(func() { c.running, c.ready, c.death = false, false, err })
		if err != nil {
			c.options.Logger.Error(err, "kube-controller-manager has died; no garbage will be collected")
			return
		}
	}
}

// run runs one process until ctx ends or a restart would help. An error is fatal.
func (c *collector) run(ctx context.Context) error {
	client := c.options.Client
	api, err := c.crds.awaitDiscovery(ctx, client)
	if err != nil {
		return nil // Only ctx can end that wait.
	}
	stall := c.crds.warm(ctx, client, api)
	if ctx.Err() != nil {
		return nil
	}
	p, err := c.options.Guard.Start(c.command)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	defer func() {
		// First, since a new kind's first object may be on its way.
		p.Kill()
		cancel()
		watching.Wait()
	}()
	meanwhile := func(do func()) {
		watching.Add(1)
		go func() {
			defer watching.Done()
			do()
		}()
	}
	meanwhile(func() { c.watchConversions(ctx, api, stall) })

	err = awaitLog(ctx, p, func(output string) (bool, error) {
		return strings.Contains(output, collectorReady), skippedError(output, c.selection)
	})
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	c.locked(func() { c.ready = ctx.Err() == nil })
	meanwhile(func() { c.collectStranded(ctx) })
	select {
	case <-p.Done():
	case <-ctx.Done():
	}
	if p.Exited() {
		return p.ExitError()
	}
	return nil
}

// watchConversions names a conversion webhook that fails, and restarts the
// collector when it recovers, which is sooner than the collector's own back-off.
func (c *collector) watchConversions(ctx context.Context, api kube.API, stall error) {
	for stall == nil {
		if !sleep(ctx, conversionCheck) {
			return
		}
		stall = c.crds.warm(ctx, c.options.Client, api)
	}
	if ctx.Err() != nil {
		return
	}
	c.options.Logger.Error(stall, "garbage collection is held up by a conversion webhook")
	c.locked(func() {
		if ctx.Err() == nil {
			c.stall = stall
		}
	})
	for stall != nil && sleep(ctx, conversionCheck) {
		stall = c.crds.warm(ctx, c.options.Client, api)
	}
	c.locked(c.endRun)
}

// await waits until the collector works, or cannot.
func (c *collector) await(ctx context.Context) error {
	var failure error
	err := kube.Poll(ctx, func() (done bool, _ error) {
		c.locked(func() {
			switch {
			case c.death != nil:
				failure = c.death
			case c.stopped:
				failure = errors.New("the controller manager has been stopped")
			case c.paused:
				failure = errors.New("the garbage collector was paused again before it was ready")
			default:
				failure = c.stall
			}
			done = c.ready || failure != nil
		})
		return done, nil
	})
	if err != nil {
		return fmt.Errorf("wait for the garbage collector: %w", notReady(ctx, c.command.Log.Text()))
	}
	return failure
}

func (c *collector) pause() error {
	c.locked(func() {
		c.paused = true
		c.endRun()
	})
	return kube.Poll(context.Background(), func() (done bool, err error) {
		c.locked(func() { done, err = !c.running || !c.paused, c.death })
		return done, err
	})
}

// resume also retries after a stall, since the caller may just have cured it.
func (c *collector) resume() {
	c.locked(func() {
		if c.paused || c.stall != nil {
			c.paused = false
			c.endRun()
		}
	})
}

func (c *collector) status() controllers.Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.death != nil:
		return controllers.Status{State: controllers.Dead, Cause: c.death}
	case c.paused:
		return controllers.Status{State: controllers.Paused}
	case c.stall != nil:
		return controllers.Status{State: controllers.Stalled, Cause: c.stall}
	case !c.ready:
		return controllers.Status{State: controllers.Starting}
	default:
		return controllers.Status{}
	}
}
