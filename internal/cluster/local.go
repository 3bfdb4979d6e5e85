package cluster

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// A localStart has the steps that are common to the clusters whose API server this process runs.
type localStart struct {
	*start
	paths           map[string]string
	serverVersion   binaries.Version
	schedulerBinary string
	choice          backend.Choice

	audit       plane.Audit
	writes      *writes.Index
	controllers *backend.Controllers
	nodes       nodes.Nodes
	local       *backend.Local
	// started is set once the cluster is ready for guests.
	started atomic.Bool
}

type resolver func(*binaries.Fetcher, binaries.Request) (binaries.Result, error)

// chooseBinaries chooses the binaries and the controllers, so that a bad setting fails before
// any server starts.
func (s *localStart) chooseBinaries(ctx context.Context, resolve resolver) error {
	none, err := controllers.Preselect(s.config.HasNodes(), s.config.Lists...)
	if err != nil {
		return err
	}
	request := s.config.Binaries
	request.NoManager = none
	fetcher, err := binaries.NewFetcher(s.config.Getenv, s.config.DefaultIndexURL)
	if err != nil {
		return err
	}
	fetcher.Status = binaries.PlainStatus{Out: s.logger.Stderr()}
	found, err := resolve(fetcher, request)
	if err != nil {
		return err
	}
	s.paths, s.serverVersion = found.Paths, found.Server
	s.choice = backend.Choice{Version: found.Server}

	// Each of these may have to run a binary, so they are done concurrently.
	group, ctx := errgroup.WithContext(ctx)
	if !none {
		group.Go(func() (err error) {
			s.choice, err = backend.Choose(ctx, s.config, s.config.HasNodes(), found.Paths[binaries.ControllerManager], found.Manager)
			return err
		})
	}
	if s.config.HasNodes() {
		group.Go(func() (err error) {
			s.schedulerBinary, err = fetcher.ResolveScheduler(ctx, request, found)
			return err
		})
	}
	return group.Wait()
}

// useAudit takes the result of opening the audit log.
func (s *localStart) useAudit(opened plane.Audit, err error) error {
	if err != nil {
		return err
	}
	s.audit = opened
	s.cleanups.push(opened.Log.Close)
	return nil
}

func (s *localStart) planeOptions() plane.Options {
	return plane.Options{
		Config: s.config, Paths: s.paths, Version: s.serverVersion, Signer: s.choice.Selection.Has(controllers.CSRSigning),
		Guard: s.guard, Audit: s.audit, Logger: s.logger,
	}
}

func (s *localStart) connect(ctx context.Context) error {
	if err := s.makeClient(); err != nil {
		return err
	}
	s.writes = writes.NewIndex(s.audit.Log)
	s.observe(s.audit.Log, s.client.FindOwner)
	return s.awaitDefaultNamespace(ctx)
}

// startParts starts everything beside the API server but the controllers. It must run before the
// caller's webhooks are installed, because those are not served yet and could refuse a node.
func (s *localStart) startParts(ctx context.Context) error {
	establisher := &kcm.Establisher{}
	if s.server.LeavesEstablishing {
		establisher = kcm.StartEstablisher(s.client)
	}
	s.cleanups.pushInfallible(establisher.Stop)

	out, errOut := s.config.Output(nil, nil)
	simulated, err := nodes.Start(ctx, nodes.Options{
		Count: s.config.Nodes, Server: s.server.Facts(), Client: s.client,
		SchedulerBinary: s.schedulerBinary, SchedulerConfig: s.server.Scheduler, Out: out, Err: errOut,
		Guard: s.guard, Timeout: s.config.StartTimeout, Logger: s.logger,
	})
	if err != nil {
		return err
	}
	s.nodes = simulated
	s.cleanups.push(simulated.Stop)

	s.controllers = s.newControllers(establisher, s.writes)
	s.controllers.Prepare(s.choice)
	s.local = backend.NewLocal(s.controllers, simulated, s.log, s.record)
	s.cleanups.pushInfallible(s.local.Stop)
	s.backend = s.local.Own()
	return nil
}

func (s *start) newControllers(establisher *kcm.Establisher, index *writes.Index) *backend.Controllers {
	c := &backend.Controllers{
		Config: s.config, Server: s.server, Client: s.client, Guard: s.guard, Logger: s.logger,
		Establisher: establisher, Writes: index,
	}
	s.cleanups.push(c.Stop)
	return c
}

// acceptGuests lets other processes attach to the cluster. A failure is only a warning,
// because the cluster works without guests.
func (s *localStart) acceptGuests(port string) {
	host := attach.Host{
		Describe: s.describe,
		Admit:    func() attach.Suite { return s.local.Admit() },
		Own:      func() backend.Backend { return s.local.Own() },
		Logger:   s.logger,
	}
	stop, err := host.Serve(s.guard, port)
	if err != nil {
		s.logger.Warn(err, "a suite that attaches will treat this cluster as one that kcmenv did not start")
		return
	}
	s.cleanups.push(stop)
}

func (s *localStart) describe(ctx context.Context) (attach.Description, error) {
	if !s.started.Load() {
		return attach.Description{Starting: true}, nil
	}
	uid, err := attach.ClusterUID(ctx, s.client)
	if err != nil {
		return attach.Description{}, err
	}
	d := attach.Description{
		UID: uid, Verb: s.config.Verb, Collector: s.server.CollectorUser, Manager: s.server.ManagerUser,
		Audit: s.log.Paths(), Has: s.backend.Features(), ServerFlags: s.server.Flags,
	}
	for _, log := range s.guard.Logs() {
		d.Logs = append(d.Logs, log.Path())
	}
	d.Kubeconfig, err = kube.EncodeConfigs(map[string]*rest.Config{kube.OwnUser: s.server.Own}, kube.OwnUser)
	return d, err
}
