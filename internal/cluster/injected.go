package cluster

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// Prepare downloads the binaries that Inject would need, and checks the settings. server is
// the path of the real kube-apiserver.
func Prepare(ctx context.Context, cfg config.Config, server string) error {
	c := newCluster(cfg, nil)
	c.paths = map[string]string{binaries.APIServer: server}
	return c.findBinaries(ctx)
}

// Inject runs the kube-apiserver at the path server, with the arguments that a launcher
// such as envtest gave to its stand-in, and runs the rest of a cluster beside it. It
// returns when ctx ends or something fails. If ctx ends first, Inject calls lastLook before
// it stops the cluster, so that the caller can inspect the final state.
func Inject(ctx context.Context, cfg config.Config, server string, args []string, lastLook func(*Cluster)) error {
	c := newCluster(cfg, nil)
	c.paths, c.baseline = map[string]string{binaries.APIServer: server}, sweep.LaunchersBaseline()
	if err := c.makeGuard(ctx); err != nil {
		return err
	}
	c.serverVersion, _ = binaries.ServerVersion(ctx, server) // Launch gives a better error.
	var err error
	if c.audit, err = plane.OpenLaunchersAudit(c.guard, c.logger, args); err != nil {
		return errors.Join(err, c.Stop())
	}
	c.onStop(c.audit.Log.Close)
	c.observe(c.audit.Log)
	launched, err := plane.Launch(c.planeOptions(), args)
	if err != nil {
		return errors.Join(err, c.Stop())
	}
	c.onStop(launched.Stop)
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
		err = nil // The error is only the interruption. If the server died, Stop reports that.
	}
	return errors.Join(err, c.Stop())
}

// serveLaunched starts the rest of the cluster, and runs it until ctx ends. It cannot make
// the launcher wait, and the launcher proceeds as soon as the API server is healthy. So it
// checks the binaries while the server starts, and has everything but the controllers
// working before the server is healthy.
func (c *Cluster) serveLaunched(ctx context.Context, launched *plane.Launched, lastLook func()) error {
	awaitServing := func(ctx context.Context) (err error) {
		ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
		defer cancel()
		c.server, err = launched.AwaitServing(ctx)
		return err
	}
	if err := take(ctx, c.findBinaries, awaitServing, c.connect, c.startEstablisher, c.startNodes, c.startFinisher); err != nil {
		return err
	}

	// A short test may end while the controllers are still starting. They must keep running
	// until lastLook returns, so their context does not end with ctx.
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
