package kcm

import (
	"context"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
)

const (
	// quietAfterCRD is the pause before a restart, so that a burst of CRDs costs only one.
	quietAfterCRD = 50 * time.Millisecond
	// conversionCheck is how often the kinds that have a conversion webhook are checked.
	conversionCheck = 500 * time.Millisecond
	// longSuspension is how long CRDs may keep the collector down before that is logged.
	longSuspension = 3 * time.Second
)

// A collector runs the garbage collector's process, and restarts it as the CRDs change.
type collector struct {
	Options
	*program
	arrivals
	crds *crds
	// downSince is when a stream of CRDs began to keep the collector down, and complained is when
	// that was last logged. Both are guarded by mu.
	downSince, complained time.Time
	hasRun                bool
}

func newCollector(o Options, p *program, starting *progress) *collector {
	never := time.Unix(0, 0)
	return &collector{
		Options: o, program: p, crds: newCRDs(starting),
		arrivals: arrivals{caughtUp: never, surelyCaughtUp: never, heard: make(chan struct{}), turnDue: make(chan struct{}, 1)},
	}
}

// crdChanged restarts the collector for a new or changed kind. After a removal, a running
// collector is left alone, because it must see the CRD's objects being deleted. A collector that
// is still starting is restarted, because it would wait 30 s for a kind that no longer exists. The
// caller must hold c.mu.
func (c *collector) crdChanged(removed bool) {
	c.RestartIf(func(ready, paused bool) bool {
		if ready {
			c.workedUntil(time.Now())
		}
		switch {
		case removed && ready:
			return false
		case ready || paused || c.downSince.IsZero():
			c.downSince = time.Now()
		case min(time.Since(c.downSince), time.Since(c.complained)) > longSuspension:
			c.complained = time.Now()
			c.Logger.Info("garbage collection is suspended for as long as CRDs keep coming and going")
		}
		return true
	})
}

// prepare gets the API server ready for one launch of the garbage collector.
func (c *collector) prepare(ctx context.Context) supervisor.Run {
	if c.hasRun {
		kube.Sleep(ctx, quietAfterCRD)
	}
	c.hasRun = true
	api := c.crds.awaitDiscovery(ctx, c.Client)
	stall := c.crds.warm(ctx, c.Client, api)
	return supervisor.Run{
		AwaitReady: c.awaitProcess,
		OnceReady:  c.collectStranded,
		Throughout: func(ctx context.Context) { c.watchConversions(ctx, api, stall) },
	}
}

func (c *collector) awaitProcess(ctx context.Context, p *process.Process) error {
	err := p.AwaitLog(ctx, func(lines string) (bool, error) {
		return strings.Contains(lines, collectorReady), skippedError(lines, c.selection)
	})
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readySince = time.Now()
	return nil
}

// watchConversions reports a conversion webhook that fails. When the webhook recovers, it restarts
// the collector, which is quicker than waiting out the collector's own back-off.
func (c *collector) watchConversions(ctx context.Context, api kube.API, stall error) {
	for stall == nil && kube.Sleep(ctx, conversionCheck) {
		stall = c.crds.warm(ctx, c.Client, api)
	}
	if ctx.Err() != nil {
		return
	}
	c.Logger.Error(stall, "garbage collection is held up by a conversion webhook")
	c.SetStall(ctx, stall)
	for stall != nil && kube.Sleep(ctx, conversionCheck) {
		stall = c.crds.warm(ctx, c.Client, api)
	}
	if ctx.Err() == nil {
		c.Restart()
	}
}
