package kcm

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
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
		known.markWarmed(t.Context(), summarize(newCRD(kind)))
		return p.last.Load() != nil
	}
	if !progresses("First") || !progresses("Second") {
		t.Error("a further CRD was no progress")
	}
	if known.observe(summarize(newCRD("Second")), true); progresses("Third") {
		t.Error("a CRD in another's place was progress")
	}
}

func TestAnInterruptedStartLeavesAKindToBeWarmedByTheNext(t *testing.T) {
	known, definition := newCRDs(&progress{}), summarize(newCRD("Widget"))
	known.observe(definition, false)
	interrupted, interrupt := context.WithCancel(t.Context())
	interrupt()
	kit.Must(t, known.warm(interrupted, nil, kube.API{}))
	known.markWarmed(interrupted, definition)
	if known.isWarmed(definition) {
		t.Error("the kind counts as listed, so the collector would wait a second for its cache")
	}
}
