package cluster

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// An injectedStart has the steps for an API server that kcmenv runs for a launcher.
type injectedStart struct {
	localStart
	// binary is the path of the real kube-apiserver, and args are the launcher's arguments for it.
	binary   string
	args     []string
	launched *plane.Launched
}

// Prepare downloads the binaries that Inject would need, and checks the settings. server is
// the path of the real kube-apiserver.
func Prepare(ctx context.Context, cfg config.Config, server string) error {
	s := &injectedStart{localStart: localStart{start: newStart(cfg)}, binary: server}
	return s.findBinaries(ctx)
}

// Inject runs the kube-apiserver at the path server, with the arguments that a launcher
// such as envtest gave to its stand-in, and runs the rest of a cluster beside it. It
// returns when ctx ends or something fails. Meanwhile it calls attend, with a context that ends
// then. The cluster keeps running until attend returns, so that it can inspect the final state.
//
// It cannot make the launcher wait, and the launcher proceeds as soon as the API server is healthy.
// So it checks the binaries while the server starts, and has everything but the controllers
// working before the server is healthy.
func Inject(ctx context.Context, cfg config.Config, server string, args []string, attend func(context.Context, *report.Builder)) error {
	s := &injectedStart{localStart: localStart{start: newStart(cfg)}, binary: server, args: args}
	if err := s.launch(ctx); err != nil {
		return errors.Join(err, s.abandon())
	}
	serving, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		<-s.launched.Ended()
		cancel()
	}()
	// An error that is only the interruption is dropped. If the server died, its clean-up reports that.
	unlessInterrupted := func(err error) error {
		if serving.Err() != nil {
			return nil //nolint:nilerr // See above.
		}
		return err
	}
	if err := take(serving, s.findBinaries, s.awaitServing, s.connect, s.startParts); err != nil {
		return errors.Join(unlessInterrupted(err), s.abandon())
	}

	c := s.cluster()
	// A dry run would reach the suite's webhooks, and wrongly blame them once it has stopped serving them.
	c.reports.MayProbe = func(kube.Object) bool { return false }
	err := s.runControllers(serving, func(ctx context.Context) { attend(ctx, c.reports) })
	return errors.Join(unlessInterrupted(err), c.Stop())
}

func (s *injectedStart) findBinaries(ctx context.Context) error {
	return s.chooseBinaries(ctx, func(fetcher *binaries.Fetcher, request binaries.Request) (binaries.Result, error) {
		return fetcher.ResolveBeside(ctx, request, s.binary)
	})
}

func (s *injectedStart) launch(ctx context.Context) error {
	if err := s.makeGuard(ctx); err != nil {
		return err
	}
	s.paths = map[string]string{binaries.APIServer: s.binary}
	s.serverVersion, _ = binaries.ServerVersion(ctx, s.binary) // Launch gives a better error.
	if err := s.useAudit(plane.OpenLaunchersAudit(s.guard, s.logger, s.args)); err != nil {
		return err
	}
	launched, err := plane.Launch(s.planeOptions(), s.args)
	if err != nil {
		return err
	}
	s.launched = launched
	s.cleanups.push(launched.Stop)
	s.acceptGuests(launched.Port())
	return nil
}

func (s *injectedStart) awaitServing(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, s.config.StartTimeout)
	defer cancel()
	s.server, err = s.launched.AwaitServing(ctx)
	return err
}

// runControllers starts the controllers, and calls attend with a context that also ends if that fails.
func (s *injectedStart) runControllers(ctx context.Context, attend func(context.Context)) error {
	// A short test may end while the controllers are still starting. They must keep running
	// until attend returns, so their context does not end with ctx.
	starting, abandon := context.WithCancel(context.WithoutCancel(ctx))
	group, attending := errgroup.WithContext(ctx)
	group.Go(func() error {
		err := take(starting, s.controllers.Launch, s.nodes.AwaitStart, s.takeBaseline)
		s.started.Store(err == nil)
		return err
	})
	attend(attending)
	abandon()
	return group.Wait()
}

// takeBaseline waits out an etcd that the launcher has stopped, since only "kcmenv reset" needs it.
func (s *injectedStart) takeBaseline(ctx context.Context) error {
	return kube.Poll(ctx, func() (bool, error) {
		s.client.AwaitHealth(ctx)
		return s.local.Own().TakeLaunchersBaseline(ctx) == nil, nil
	})
}
