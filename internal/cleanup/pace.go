package cleanup

import (
	"context"
	"maps"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// An obstacle, such as a webhook that refuses, gives no sign when it goes. So the next
	// pause takes this part of the time that it has lasted, up to longestBackOff.
	backOffShare   = 4
	longestBackOff = 10 * time.Second
	// longestWatch ends the sweep of a namespace that somebody has finalized with objects still in it.
	longestWatch = time.Minute
)

// An outcome is how a pass of a sweep ended.
type outcome struct {
	over bool
	// left is what the pass found in the namespace.
	left kube.Listing
	// obstructed is set if a request failed, or if some kind could not be listed.
	obstructed bool
}

// repeat makes passes until the work is over. A namespace can be stuck for the rest of a
// suite, so it costs next to nothing while nothing changes.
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

// await waits for a time, or for a change to what was listed. It reports whether the sweep was woken before that.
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
