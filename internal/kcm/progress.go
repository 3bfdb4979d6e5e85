package kcm

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// progress is when a start last got further. Its steps grow with the number of CRDs, so no fixed time suits them all.
type progress struct{ last atomic.Pointer[time.Time] }

func (p *progress) note() {
	now := time.Now()
	p.last.Store(&now)
}

// patient returns a context that ends, with a cause, once there has been no progress for a time.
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
