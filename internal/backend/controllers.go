package backend

import (
	"context"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// Controllers are the controllers that this process runs beside an API server. A test may stop
// them, and start them again. Set the exported fields first.
type Controllers struct {
	// Config is the cluster's. That of a later start says only which controllers to run, and how.
	Config      config.Config
	Server      plane.Server
	Client      *kube.Client
	Guard       *process.Guard
	Logger      *logging.Logger
	Establisher *kcm.Establisher
	Writes      *writes.Index

	mu     sync.Mutex
	launch launch
	// manager is nil unless the controllers have been started, and not stopped.
	manager *kcm.Manager

	// pauseMu is held while the garbage collector is told to pause or resume, so that one holder's
	// leaving cannot undo another's pause.
	pauseMu sync.Mutex
	pauses  sets.Set[*pause]
}

// A launch is what the controllers are started with.
type launch struct {
	Choice
	cfg       config.Config
	facts     flags.ServerFacts
	podsFirst bool
}

// Prepare decides what Launch will start. From then on, those controllers count as starting.
func (c *Controllers) Prepare(choice Choice) {
	c.prepare(launch{Choice: choice, cfg: c.Config, facts: c.Server.Facts()})
}

func (c *Controllers) prepare(l launch) {
	l.podsFirst = flags.PodsFirst(l.Version.String(), l.facts, l.cfg.Manager.Args)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.launch = l
}

func (c *Controllers) now() (launch, *kcm.Manager) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.launch, c.manager
}

// Launch starts the controllers that have been prepared, and returns once they work.
func (c *Controllers) Launch(ctx context.Context) error {
	l, _ := c.now()
	if l.Selection.Empty() {
		return nil
	}
	if reason := c.Guard.Unguarded(); reason != nil {
		c.Logger.Warn(reason, process.UnguardedWarning)
	}
	out, errOut := c.Config.Output(l.cfg.Manager.Out, l.cfg.Manager.Err)
	manager, err := kcm.Start(ctx, kcm.Options{
		Binary: l.Binary, Controllers: l.Selection, Server: l.facts, Nodes: c.Config.HasNodes(),
		Args: l.cfg.Manager.Args, Out: out, Err: errOut,
		Client: c.Client, Collector: c.Server.Collector, Others: c.Server.Manager,
		Establisher: c.Establisher, Writes: c.Writes,
		Guard: c.Guard, Timeout: c.Config.StartTimeout, Logger: c.Logger,
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	c.manager = manager
	if err != nil {
		c.launch.Selection = controllers.Selection{}
	}
	return err
}

// Start finds a binary that fits the API server, and starts cfg's controllers, other than those
// that already run elsewhere. Two copies of one would work against each other.
func (c *Controllers) Start(ctx context.Context, cfg config.Config, elsewhere []string) error {
	if _, manager := c.now(); manager != nil {
		return ErrRunning
	}
	none, err := controllers.Preselect(c.Config.HasNodes(), cfg.Lists...)
	if none || err != nil {
		return err
	}
	cfg.StartTimeout = c.Config.StartTimeout
	serverVersion, facts, err := AskServer(ctx, c.Server, c.Client, cfg.StartTimeout)
	if err != nil {
		return err
	}
	fetcher, err := binaries.NewFetcher(cfg.Getenv, cfg.DefaultIndexURL)
	if err != nil {
		return err
	}
	binary, version, err := fetcher.ResolveManager(ctx, cfg.Binaries, serverVersion, c.Server.Admin.Host)
	if err != nil {
		return err
	}
	choice, err := Choose(ctx, cfg, c.Config.HasNodes(), binary, version)
	if err != nil {
		return err
	}
	choice.Selection = choice.Selection.Without(elsewhere)
	c.prepare(launch{Choice: choice, cfg: cfg, facts: facts})
	return c.Launch(ctx)
}

// Stop stops the controllers if they are running. It returns an error if one of their processes had died.
func (c *Controllers) Stop() error {
	c.pauseMu.Lock()
	clear(c.pauses)
	c.pauseMu.Unlock()

	c.mu.Lock()
	manager := c.manager
	c.manager, c.launch.Selection = nil, controllers.Selection{}
	c.mu.Unlock()
	if manager == nil {
		return nil
	}
	return manager.Stop()
}

// features returns those of a cluster's Features that depend on the controllers.
func (c *Controllers) features() Features {
	l, manager := c.now()
	features := Features{Controllers: l.Selection.Names(), Available: l.Available, PodsFirst: l.podsFirst}
	if manager != nil {
		features.Binary = l.Binary
	}
	return features
}

// PodsFirst reports whether the namespace controller deletes nothing else while a pod remains.
func (c *Controllers) PodsFirst() bool {
	l, _ := c.now()
	return l.podsFirst
}

// Status tells what a controller is doing.
func (c *Controllers) Status(controller string) controllers.Status {
	l, manager := c.now()
	switch {
	case manager != nil:
		return manager.Status(controller)
	case l.Selection.Has(controller):
		return controllers.Status{Controller: controller, State: controllers.Starting}
	default:
		return controllers.Status{Controller: controller, State: controllers.Off}
	}
}
