package standin

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const launcherPoll = 50 * time.Millisecond

var errOrphaned = errors.New("the launcher has ended")

// lifetime ends with the launcher or the Session, unless the cluster is to be kept.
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
			r.link.close() // The Session waits for that.
		}
	}()
	return ctx, func() { end(nil) }
}

// awaitEnd polls, because Linux's parent-death signal comes when the launching thread ends, and macOS has none.
func (r run) awaitEnd(ctx context.Context, launcher int) error {
	for ctx.Err() == nil && !r.link.isDismissed() && os.Getppid() == launcher {
		kube.Sleep(ctx, launcherPoll)
	}
	if os.Getppid() == launcher {
		return nil
	}
	// The API server's stand-in needs etcd for its last look.
	if r.Name == binaries.Etcd {
		r.link.awaitDismissal(ctx, lookPatience)
	}
	return errOrphaned
}

// removeAbandoned removes a temporary folder of envtest's, which a launcher that has died no longer can.
func (r run) removeAbandoned(ctx context.Context, flag string) {
	dir := r.given.Value(flag)
	if errors.Is(context.Cause(ctx), errOrphaned) && filepath.Dir(dir) == filepath.Clean(os.TempDir()) && strings.HasPrefix(filepath.Base(dir), "k8s_test_framework_") {
		_ = os.RemoveAll(dir) // Plain envtest would leave it too.
	}
}
