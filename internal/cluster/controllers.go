package cluster

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// A choice is a kube-controller-manager binary and the controllers to run with it.
type choice struct {
	binary    string
	version   binaries.Version
	selection controllers.Selection
	// available lists the controllers that the binary has. It is empty if the binary was not asked.
	available []string
}

// running describes the controllers that are running now. manager is nil if there are none.
type running struct {
	manager   *kcm.Manager
	binary    string
	podsFirst bool
}

// findBinaries chooses the binaries and the controllers, so that a bad setting fails before
// any server starts.
func (c *Cluster) findBinaries(ctx context.Context) error {
	request := c.config.Binaries
	none, err := controllers.Preselect(c.config.HasNodes(), c.config.Lists...)
	if request.NoManager = none; err != nil {
		return err
	}
	fetcher, err := binaries.NewFetcher(c.config.Getenv, c.config.DefaultIndexURL)
	if err != nil {
		return err
	}
	fetcher.Status = binaries.PlainStatus{Out: c.logger.Stderr()}
	var found binaries.Result
	if c.config.Mode == config.Injected {
		found, err = fetcher.ResolveBeside(ctx, request, c.paths[binaries.APIServer])
	} else {
		found, err = fetcher.Resolve(ctx, request)
	}
	if c.paths, c.serverVersion, c.chosen.version = found.Paths, found.Server, found.Server; err != nil {
		return err
	}
	// Each of these may have to run a binary, so they are done concurrently.
	group, ctx := errgroup.WithContext(ctx)
	if !none {
		group.Go(func() (err error) {
			c.chosen, err = c.choose(ctx, c.config, found.Paths[binaries.ControllerManager], found.Manager)
			return err
		})
	}
	if c.config.HasNodes() {
		group.Go(func() (err error) {
			c.schedulerBinary, err = fetcher.ResolveScheduler(ctx, request, found)
			return err
		})
	}
	return group.Wait()
}

// choose selects the controllers to run. It asks the binary which controllers it has,
// unless all the wanted ones exist in every version.
func (c *Cluster) choose(ctx context.Context, cfg config.Config, binary string, version binaries.Version) (choice, error) {
	selection, err := controllers.Select(controllers.KnownCatalog().WithNodes(c.config.HasNodes()), cfg.Lists...)
	var catalog controllers.Catalog
	if err != nil || !selection.WithinBasic() {
		if catalog, err = kcm.ReadCatalog(ctx, binary, cfg.StartTimeout); err == nil {
			selection, err = controllers.Select(catalog.WithNodes(c.config.HasNodes()), cfg.Lists...)
		}
	}
	return choice{binary: binary, version: version, selection: selection, available: catalog.Names()}, err
}

func (c *Cluster) meetExisting(ctx context.Context) error {
	if c.guest != nil {
		c.warnAsGuest()
		return nil
	}
	if c.config.FastNamespaceDeletion || c.config.FinishPodDeletion {
		c.logger.Info("FastNamespaceDeletion and FinishPodDeletion do not apply to an existing cluster")
	}
	if c.config.Nodes > 0 {
		c.logger.Warn(errors.New("its own nodes run its pods; for simulated ones, start it with \"kcmenv up --nodes N\""), "Nodes and KCM_NODES do nothing on an existing cluster")
	}
	return c.learnVersion(ctx)
}

func (c *Cluster) learnVersion(ctx context.Context) error {
	version, facts, err := c.askServer(ctx)
	c.running.podsFirst = flags.PodsFirst(version, facts, c.config.Manager.Args)
	return err
}

// askServer returns the API server's version and the facts about it. The facts come from
// its flags, if those are known, and from its version endpoint.
func (c *Cluster) askServer(ctx context.Context) (version string, facts flags.ServerFacts, err error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	info, err := c.client.Version(ctx)
	if err != nil {
		return "", facts, fmt.Errorf("reach the API server at %s: %w; start it first", c.server.Admin.Host, err)
	}
	facts = c.server.Facts()
	if len(facts.EmulatedVersion) == 0 && info.EmulationMinor != "" && info.EmulationMinor != strings.TrimSuffix(info.Minor, "+") {
		facts.EmulatedVersion = []string{info.EmulationMajor + "." + info.EmulationMinor}
	}
	return info.GitVersion, facts, nil
}

func (c *Cluster) startAlone(ctx context.Context) error {
	c.warnAlone()
	return c.StartControllers(ctx, c.config)
}

func (c *Cluster) startChosenControllers(ctx context.Context) error {
	return c.runControllers(ctx, c.config, c.chosen, c.server.Facts())
}

// StartControllers starts cfg's controllers beside an API server that is already running.
func (c *Cluster) StartControllers(ctx context.Context, cfg config.Config) error {
	if none, err := controllers.Preselect(c.config.HasNodes(), cfg.Lists...); none || err != nil {
		return err
	}
	cfg.StartTimeout, cfg.AttachOutput = c.config.StartTimeout, c.config.AttachOutput
	serverVersion, facts, err := c.askServer(ctx)
	if err != nil {
		return err
	}
	fetcher, err := binaries.NewFetcher(cfg.Getenv, cfg.DefaultIndexURL)
	if err != nil {
		return err
	}
	binary, version, err := fetcher.ResolveManager(ctx, cfg.Binaries, serverVersion, c.server.Admin.Host)
	if err != nil {
		return err
	}
	chosen, err := c.choose(ctx, cfg, binary, version)
	if err != nil {
		return err
	}
	// Leave out the controllers that the host runs, since two copies would work against each other.
	if c.guest != nil {
		chosen.selection = chosen.selection.Without(c.guest.Controllers)
	}
	return c.runControllers(ctx, cfg, chosen, facts)
}

func (c *Cluster) runControllers(ctx context.Context, cfg config.Config, chosen choice, facts flags.ServerFacts) (err error) {
	now := running{binary: chosen.binary, podsFirst: flags.PodsFirst(chosen.version.String(), facts, cfg.Manager.Args)}
	if !chosen.selection.Empty() {
		if reason := c.guard.Unguarded(); reason != nil {
			c.logger.Warn(reason, process.UnguardedWarning)
		}
		out, errOut := cfg.Output(cfg.Manager.Out, cfg.Manager.Err)
		now.manager, err = kcm.Start(ctx, kcm.Options{
			Binary: chosen.binary, Controllers: chosen.selection, Server: facts, Nodes: c.config.HasNodes(), Args: cfg.Manager.Args, Out: out, Err: errOut,
			Client: c.client, Collector: c.server.Collector, Others: c.server.Manager, Establisher: c.establisher, Writes: c.writes,
			Guard: c.guard, Timeout: cfg.StartTimeout, Logger: c.logger,
		})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.running = now
	return err
}

// StopControllers stops the controllers if they are running. It returns an error if one of
// their processes had already died.
func (c *Cluster) StopControllers() error {
	c.mu.Lock()
	manager := c.running.manager
	c.running.manager = nil
	c.mu.Unlock()
	if manager == nil {
		return nil
	}
	return manager.Stop()
}

func (c *Cluster) now() running {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.running
}

// Collector returns what pauses and resumes the garbage collector, or nil if no controllers run.
func (c *Cluster) Collector() attach.Collector {
	manager := c.Manager()
	if c.guest != nil && (manager == nil || slices.Contains(c.guest.Controllers, controllers.GarbageCollector)) {
		return c.guest
	} else if manager != nil {
		return manager
	}
	return nil
}

// Manager returns the running controllers, or nil.
func (c *Cluster) Manager() *kcm.Manager { return c.now().manager }

// ManagerBinary returns the path of the kube-controller-manager that was last started, or "".
func (c *Cluster) ManagerBinary() string { return c.now().binary }

// Serves reports whether cfg points to this cluster's API server.
func (c *Cluster) Serves(cfg *rest.Config) bool {
	theirs, _, err := rest.DefaultServerUrlFor(cfg)
	ours, _, ourErr := rest.DefaultServerUrlFor(c.server.Own)
	return err == nil && ourErr == nil && theirs.Host == ours.Host
}

func (c *Cluster) podsFirst() bool { return c.now().podsFirst }

func (c *Cluster) status(controller string) controllers.Status {
	if c.guest != nil {
		return c.guest.Status(controller)
	} else if c.Existing() {
		return controllers.Status{State: controllers.Working}
	} else if controller == binaries.Scheduler {
		return c.nodes.SchedulerStatus()
	} else if manager := c.Manager(); manager != nil {
		return manager.Status(controller)
	} else if c.config.Mode == config.Injected && c.chosen.selection.Has(controller) {
		return controllers.Status{State: controllers.Starting}
	}
	return controllers.Status{Controller: controller, State: controllers.Off}
}
