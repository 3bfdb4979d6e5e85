package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Controllers is the state of a ControllerManager. The zero value is stopped.
type Controllers struct {
	mu        sync.Mutex
	manager   *kcm.Manager
	selection controllers.Selection
	// release frees what was made for a manager that runs alone.
	release func() error
}

// StartAlone runs the controllers beside an API server that something else started.
func (c *Controllers) StartAlone(ctx context.Context, managerSettings ManagerSettings, config *rest.Config) (err error) {
	if config == nil {
		return errors.New("the config is nil; pass the one that starting the API server returned")
	}
	settings := Settings{Envtest: &envtest.Environment{}, Manager: managerSettings}
	if err := settings.readEnvironment(); err != nil {
		return err
	}
	if settings.existing {
		logger().Info("USE_EXISTING_CLUSTER is set, so the cluster's own controllers are relied on")
		return nil
	}
	if none, err := controllers.Preselect(managerSettings.lists()...); none || err != nil {
		return err
	}
	options := kcm.Options{Others: config, Collector: rest.CopyConfig(config)}
	options.Collector.Impersonate = rest.ImpersonationConfig{UserName: kube.CollectorUser}
	if options.Client, err = kube.NewClient(config); err != nil {
		return err
	}
	release := func() error {
		options.Client.Close()
		if options.Guard == nil {
			return nil
		}
		return options.Guard.Close()
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, release())
		}
	}()
	if options.Binary, options.Server, err = findManager(ctx, settings, options.Client, config.Host); err != nil {
		return err
	}
	if options.Controllers, err = managerSettings.selectFor(ctx, options.Binary); err != nil {
		return err
	}
	if options.Guard, err = newGuard(); err != nil {
		return err
	}
	warnUnguarded(options.Guard.Unguarded())
	return c.start(ctx, settings, options, release)
}

func findManager(ctx context.Context, settings Settings, client *kube.Client, host string) (string, flags.ServerFacts, error) {
	reach, cancel := context.WithTimeout(ctx, settings.startTimeout)
	defer cancel()
	info, err := client.Version(reach)
	if err != nil {
		return "", flags.ServerFacts{}, fmt.Errorf("reach the API server at %s: %w; start it first", host, err)
	}
	var facts flags.ServerFacts
	if info.EmulationMinor != "" && info.EmulationMinor != strings.TrimSuffix(info.Minor, "+") {
		facts.EmulatedVersion = []string{info.EmulationMajor + "." + info.EmulationMinor}
	}
	fetcher, err := binaries.NewFetcher(settings.Manager.DefaultIndexURL)
	if err != nil {
		return "", facts, err
	}
	binary, err := fetcher.ResolveManager(ctx, *settings.Manager.Path, info.GitVersion, host)
	return binary, facts, err
}

// start completes options from settings, and starts the manager.
func (c *Controllers) start(ctx context.Context, settings Settings, options kcm.Options, release func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.manager != nil {
		return errors.New("the controller manager is already running; Stop it first")
	}
	if options.Controllers.Empty() {
		return nil
	}
	*settings.Manager.Path = options.Binary
	options.Args, options.Timeout, options.Logger = settings.Manager.Args, settings.startTimeout, logger()
	options.Out, options.Err = attached(settings.Envtest, settings.Manager.Out, settings.Manager.Err)
	running, err := kcm.Start(ctx, options)
	if err != nil {
		return err
	}
	c.manager, c.selection, c.release = running, options.Controllers, release
	return nil
}

// attached applies AttachControlPlaneOutput to a process's writers.
func attached(env *envtest.Environment, out, err io.Writer) (io.Writer, io.Writer) {
	if !env.AttachControlPlaneOutput {
		return out, err
	}
	return cmp.Or[io.Writer](out, os.Stdout), cmp.Or[io.Writer](err, os.Stderr)
}

// Stop stops the controllers if they run, and reports a process that had died.
func (c *Controllers) Stop() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.manager == nil {
		return nil
	}
	err := c.manager.Stop()
	if c.release != nil {
		err = errors.Join(err, c.release())
	}
	c.manager, c.selection, c.release = nil, controllers.Selection{}, nil
	return err
}

// Running returns the manager, or why there is none.
func (c *Controllers) Running() (*kcm.Manager, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.manager == nil {
		return nil, errors.New("no controller manager is running: it is not started, KCM_CONTROLLERS is none, or the cluster is an existing one")
	}
	return c.manager, nil
}

func (c *Controllers) status(controller string) controllers.Status {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.selection.Has(controller) {
		return controllers.Status{Controller: controller, State: controllers.Off}
	}
	return c.manager.Status(controller)
}

// warnUnguarded goes to standard error too, since many suites set no logger.
func warnUnguarded(reason error) {
	if reason != nil {
		const message = "running unguarded: if this process ends without Stop, the control plane keeps running"
		logger().Info(message, "reason", reason.Error())
		fmt.Fprintf(os.Stderr, "kcmenv: %s (%v)\n", message, reason)
	}
}
