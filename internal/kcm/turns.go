package kcm

import (
	"context"
	"sync"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// These are how long CRDs may keep the collector down before it gets a turn (see arrivals),
	// when garbage is likely and when it is only possible. If there can be no garbage it gets no
	// turn, so a suite that only installs CRDs is never held up.
	waitIfLikely, waitIfPossible = time.Second, 10 * time.Second
	// workTime is how long the collector works in a turn, once it is ready.
	workTime = 500 * time.Millisecond
	// These are how long a working collector takes to begin on new garbage, usually and on a very
	// busy machine. Once it has begun, its own deletions count as a sign of more garbage.
	reactionTime, slowestReaction = workTime / 2, 5 * time.Second
	// longestTurn limits a turn, so that it ends before the API server would establish
	// a held CRD by itself.
	longestTurn = 4 * time.Second
	turnPoll    = 2 * time.Millisecond
)

// arrivals decides when the collector is told of a new CRD. kcmenv establishes the
// CRD only after that.
//
// Normally the collector is told at once, and restarts. An endless stream of CRDs would then keep
// it from ever working. So after a while it gets a "turn": a time to work during which new CRDs are
// held back, unestablished. Such a CRD is not in discovery and has no objects, so the collector
// need not know of it.
type arrivals struct {
	mu sync.Mutex
	// held has the CRDs that are being held back. It is nil except during a turn.
	held      map[types.UID]crd
	turnEnded time.Time
	// readySince is when the collector last became ready.
	readySince time.Time
	// The collector has probably begun on any garbage that arose before caughtUp, and has had ample
	// time for any that arose before surelyCaughtUp.
	caughtUp, surelyCaughtUp time.Time
	// heard is closed, and replaced, each time that the collector is told of a CRD.
	heard chan struct{}
	// turnDue is signalled when a turn begins.
	turnDue chan struct{}
}

// observe handles an event from the CRD watch.
func (c *collector) observe(definition *apiextensionsv1.CustomResourceDefinition, gone bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := summarize(definition)
	delete(c.held, now.uid)
	if c.held == nil || c.crds.has(now.uid) || apihelpers.IsCRDConditionTrue(definition, apiextensionsv1.Established) {
		c.hear(now, gone)
	} else if !gone {
		c.held[now.uid] = now
	}
	if c.held == nil && c.starved() {
		c.held = map[types.UID]crd{}
		c.turnDue <- struct{}{}
	}
}

// hear tells the collector of a CRD, and restarts it if need be. The caller must hold c.mu.
func (c *collector) hear(definition crd, gone bool) {
	if c.crds.observe(definition, gone) {
		c.crdChanged(gone)
	}
	close(c.heard)
	c.heard = make(chan struct{})
}

// starved reports whether the collector is due a turn. The caller must hold c.mu.
func (c *collector) starved() bool {
	if !c.Establisher.active() || c.Writes.Blind() || c.Status().State != controllers.Starting {
		return false
	}
	waited := min(time.Since(c.downSince), time.Since(c.turnEnded))
	likely, possible := c.Writes.LastGarbage()
	if waited > waitIfPossible && (likely.After(c.surelyCaughtUp) || possible.After(c.surelyCaughtUp)) {
		return true
	}
	return waited > waitIfLikely && likely.After(c.caughtUp)
}

// workedUntil notes that the collector has worked without a break since it became ready. The
// caller must hold c.mu.
func (c *collector) workedUntil(now time.Time) {
	if now.Sub(c.readySince) > reactionTime {
		c.caughtUp = now.Add(-reactionTime)
	}
	if now.Sub(c.readySince) > slowestReaction {
		c.surelyCaughtUp = now.Add(-slowestReaction)
	}
}

// resume resumes a paused collector. Its caller waits for the collector to work, so resume also
// marks it as behind on all garbage, which entitles it to a turn.
func (c *collector) resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.caughtUp = time.Time{}
	c.Resume()
}

// awaitAware is the Establisher's gate for the collector. It returns once the collector has been told
// of the CRD, and any process that was started before that has ended.
func (c *collector) awaitAware(ctx context.Context, uid types.UID) {
	for ctx.Err() == nil {
		c.mu.Lock()
		known, heard := c.crds.has(uid), c.heard
		c.mu.Unlock()
		if known {
			c.AwaitInterrupted(ctx)
			return
		}
		select {
		case <-heard:
		case <-ctx.Done():
		}
	}
}

// takeTurns ends each turn that observe has begun.
func (c *collector) takeTurns(lifetime context.Context) {
	for {
		select {
		case <-lifetime.Done():
			return
		case <-c.turnDue:
		}
		c.awaitEndOfTurn(lifetime)
		c.mu.Lock()
		for _, definition := range c.held {
			c.Logger.Info("a new CRD was established late, so that the garbage collector could work between restarts", "crd", definition.name)
			c.hear(definition, false)
		}
		c.held, c.turnEnded = nil, time.Now()
		c.mu.Unlock()
	}
}

func (c *collector) awaitEndOfTurn(lifetime context.Context) {
	ctx, cancel := context.WithTimeout(lifetime, longestTurn)
	defer cancel()
	if !c.Writes.Works(ctx, c.Client) {
		return
	}
	for starting := time.Now(); time.Since(starting) < workTime && !c.heldKindIsWritten() && kube.Sleep(ctx, turnPoll); {
		if state := c.Status().State; state == controllers.Starting {
			starting = time.Now()
		} else if state != controllers.Working {
			return
		}
	}
}

// heldKindIsWritten reports whether a client has begun to write an object of a held CRD. A client
// that skips discovery can, because the API server serves a kind before it is established.
func (c *collector) heldKindIsWritten() bool {
	inUse := c.Writes.InUse()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, definition := range c.held {
		if inUse.Has(schema.ParseGroupResource(definition.name)) {
			return true
		}
	}
	return false
}
