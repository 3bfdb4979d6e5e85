package kcm

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// progress holds the time at which a start last made progress. A start takes longer the more CRDs
// there are, so no fixed time-out would suit every suite.
type progress struct{ last atomic.Pointer[time.Time] }

func (p *progress) note() {
	now := time.Now()
	p.last.Store(&now)
}

// patient returns a context that is cancelled with cause once there has been no progress for the
// duration of patience.
func (p *progress) patient(ctx context.Context, patience time.Duration, cause error) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	p.note()
	go func() {
		for left := patience; left > 0 && kube.Sleep(ctx, left); {
			left = patience - time.Since(*p.last.Load())
		}
		cancel(cause)
	}()
	return ctx, func() { cancel(nil) }
}
