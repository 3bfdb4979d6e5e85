package cluster

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/cleanup"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// Prepare fetches what Inject would, and checks the settings. server is the real kube-apiserver.
func Prepare(ctx context.Context, cfg config.Config, server string) error {
	c := newCluster(cfg, nil)
	c.paths = map[string]string{binaries.APIServer: server}
	return c.findBinaries(ctx)
}

// Inject runs server with another launcher's command line, and the rest of a cluster beside it,
// until ctx ends or something fails. If ctx ends first, lastLook is given the cluster as it then is.
func Inject(ctx context.Context, cfg config.Config, server string, args []string, lastLook func(*Cluster)) error {
	c := newCluster(cfg, nil)
	c.paths, c.baseline = map[string]string{binaries.APIServer: server}, cleanup.LaunchersBaseline()
	if err := c.makeGuard(ctx); err != nil {
		return err
	}
	c.serverVersion, _ = binaries.ServerVersion(ctx, server) // The launch tells better what is wrong with it.
	launched, err := plane.Launch(c.planeOptions(), args)
	if err != nil {
		return errors.Join(err, c.Stop())
	}
	c.onStop(launched.Stop)
	c.server.Audit = launched.Audit
	if launched.Audit != nil {
		c.onStop(launched.Audit.Close)
	}
	c.acceptGuests(launched.Port())

	serving, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		<-launched.Ended()
		cancel()
	}()
	if err = c.serveLaunched(serving, launched, func() {
		if ctx.Err() != nil {
			lastLook(c)
		}
	}); serving.Err() != nil {
		err = nil // It was interrupted. If the server's death did that, Stop reports it.
	}
	return errors.Join(err, c.Stop())
}

// serveLaunched cannot hold the launcher back, which goes on as soon as the server is healthy.
// So the binaries are checked while the server starts, and all but the controllers work before it is healthy.
func (c *Cluster) serveLaunched(ctx context.Context, launched *plane.Launched, lastLook func()) error {
	awaitServing := func(ctx context.Context) (err error) {
		ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
		defer cancel()
		if c.server, err = launched.AwaitServing(ctx); err == nil {
			c.followRecord()
		}
		return err
	}
	if err := take(ctx, c.findBinaries, awaitServing, c.connect, c.startEstablisher, c.startNodes, c.startFinisher); err != nil {
		return err
	}

	// A short test may end while the controllers are starting, and they must outlast the last look.
	starting, abandon := context.WithCancel(context.WithoutCancel(ctx))
	group, failed := errgroup.WithContext(starting)
	group.Go(func() error {
		err := take(starting, c.startChosenControllers, c.awaitScheduler)
		if err == nil {
			close(c.started)
		}
		return err
	})
	select {
	case <-failed.Done():
	case <-ctx.Done():
		lastLook()
	}
	abandon()
	return group.Wait()
}
