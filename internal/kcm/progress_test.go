package kcm

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func TestAStartTimesOutOnlyForLackOfProgress(t *testing.T) {
	const patience = 200 * time.Millisecond
	var p progress
	cause := errors.New("no progress")
	ctx, cancel := p.patient(t.Context(), patience, cause)
	defer cancel()
	var quiet time.Duration
	// The steps last three times the patience, and then stop.
	for step, last := 0, time.Now(); ctx.Err() == nil; step++ {
		if step < 30 {
			last = time.Now()
			p.note()
		}
		kube.Sleep(ctx, patience/10)
		quiet = time.Since(last)
	}
	if quiet < patience || !errors.Is(context.Cause(ctx), cause) {
		t.Errorf("ended %s after the last step, with %v", quiet, context.Cause(ctx))
	}
}

func TestCRDsThatComeAndGoAreNoProgress(t *testing.T) {
	var p progress
	known := newCRDs(&p)
	progresses := func(kind string) bool {
		p.last.Store(nil)
		known.observe(summarize(newCRD(kind)), false)
		known.markWarmed(summarize(newCRD(kind)))
		return p.last.Load() != nil
	}
	if !progresses("First") || !progresses("Second") {
		t.Error("a further CRD was no progress")
	}
	if known.observe(summarize(newCRD("Second")), true); progresses("Third") {
		t.Error("a CRD in another's place was progress")
	}
}
