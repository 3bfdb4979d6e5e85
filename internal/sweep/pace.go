package sweep

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// Nothing signals when an obstacle, such as a webhook that refuses, has gone. So a
	// blocked sweep retries after the time since its last progress divided by backOffShare,
	// or after longestBackOff if that is shorter.
	backOffShare   = 4
	longestBackOff = 10 * time.Second
	// longestWatch limits the wait for the remaining objects to change. Without it, a sweep
	// would never notice that someone has finalized its namespace with objects still in it.
	longestWatch = time.Minute
)

// An outcome is the result of one attempt to empty and finalize a namespace.
type outcome struct {
	over bool
	// left is what the attempt found in the namespace.
	left kube.Listing
	// obstructed is set if a request failed, or if some kind could not be listed.
	obstructed bool
}

// repeat tries to empty and finalize the namespace until the work is over. A namespace can stay
// stuck for the rest of a suite, so repeat makes almost no requests while nothing changes.
func (s *sweep) repeat(ctx context.Context) {
	var before map[types.UID]string
	for progressed := time.Now(); ctx.Err() == nil; {
		result := s.pass(ctx)
		if result.over {
			return
		}
		left := result.left.Versions()
		if len(left) != len(before) {
			progressed = time.Now()
		}
		unchanged := maps.Equal(left, before)
		before = left

		kube.Sleep(ctx, kube.PauseAfter(time.Since(progressed)))
		var woken bool
		switch {
		case result.obstructed:
			woken = s.await(ctx, min(time.Since(progressed)/backOffShare, longestBackOff), kube.Listing{})
		case unchanged && len(left) > 0:
			woken = s.await(ctx, longestWatch, result.left)
		}
		if woken {
			progressed = time.Now()
		}
	}
}

// await waits until limit has passed, something in listed changes, or the sweep is woken.
// It reports whether the sweep was woken.
func (s *sweep) await(ctx context.Context, limit time.Duration, listed kube.Listing) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	changed := make(chan struct{})
	go func() {
		defer close(changed)
		s.Client.AwaitChange(ctx, listed, s.namespace.Name)
	}()
	defer func() {
		cancel()
		<-changed
	}()
	select {
	case <-s.wake:
		return true
	case <-changed:
		return false
	}
}
