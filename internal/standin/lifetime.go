package standin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const launcherPoll = 50 * time.Millisecond

var errOrphaned = errors.New("the launcher has ended")

// lifetime returns a context that ends when the launcher exits or the Session ends. With
// KCM_KEEP_CLUSTER, it outlives both.
func (r run) lifetime(ctx context.Context, launcher int) (_ context.Context, stop func()) {
	ctx, end := context.WithCancelCause(ctx)
	go func() {
		if !r.config.KeepCluster {
			end(r.awaitEnd(ctx, launcher))
			return
		}
		select {
		case <-ctx.Done():
		case <-r.link.dismissed:
			r.link.close() // Session.End waits for the connection to close.
		}
	}()
	return ctx, func() { end(nil) }
}

// awaitEnd waits until ctx or the Session ends, or the launcher exits. In the last case it returns
// errOrphaned. It polls the parent's process id, because Linux sends the parent-death signal when
// the launching thread ends, rather than the process, and macOS has no such signal.
func (r run) awaitEnd(ctx context.Context, launcher int) error {
	for ctx.Err() == nil && !r.link.isDismissed() && os.Getppid() == launcher {
		kube.Sleep(ctx, launcherPoll)
	}
	if os.Getppid() == launcher {
		return nil
	}
	return errOrphaned
}

// removeAbandoned removes the temporary envtest folder that a flag names, if the launcher
// has died and so cannot remove it.
func (r run) removeAbandoned(ctx context.Context, flag string) {
	dir := r.given.Value(flag)
	if errors.Is(context.Cause(ctx), errOrphaned) && filepath.Dir(dir) == filepath.Clean(os.TempDir()) && strings.HasPrefix(filepath.Base(dir), "k8s_test_framework_") {
		_ = os.RemoveAll(dir) // Plain envtest would leave it too.
	}
}
