// Package kcm runs kube-controller-manager beside an API server.
//
// The garbage collector has a process of its own. It learns of a new kind at
// once only by restarting, and restarting the other controllers would reset the
// namespace controller's timers.
package kcm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// Options are what Start needs.
type Options struct {
	Binary      string
	Controllers controllers.Selection
	Cluster     flags.ServerFacts
	// Args, Out and Err are the caller's.
	Args     *envtest.Arguments
	Out, Err io.Writer

	// Client makes this package's own requests. The two processes act as the two configs.
	Client            *kube.Client
	Collector, Others *rest.Config

	Guard   *process.Guard
	Timeout time.Duration
	Logger  logr.Logger
}

// A Manager is the running controllers.
type Manager struct {
	options   Options
	collector *collector

	stop    context.CancelFunc
	running sync.WaitGroup

	mu        sync.Mutex
	othersErr error
}

// Start starts the controllers, and returns once they work.
func Start(ctx context.Context, options Options) (*Manager, error) {
	lifetime, stop := context.WithCancel(context.Background())
	m := &Manager{options: options, stop: stop}
	collector, others := options.Controllers.Split()

	ctx, cancel := context.WithTimeoutCause(ctx, options.Timeout, fmt.Errorf(
		"%w after %s; raise ControlPlaneStartTimeout or KUBEBUILDER_CONTROLPLANE_START_TIMEOUT on a slow machine", errNotReady, options.Timeout))
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	if !collector.Empty() {
		group.Go(func() error { return m.startCollector(ctx, lifetime, collector, !others.Empty()) })
	}
	if !others.Empty() {
		group.Go(func() error { return m.startOthers(ctx, lifetime, others) })
	}
	if err := group.Wait(); err != nil {
		_ = m.Stop() // It could only repeat err.
		return nil, err
	}
	return m, nil
}

// command prepares the process with the given name.
func (m *Manager) command(name string, selection controllers.Selection, config *rest.Config, secondary bool) (process.Command, error) {
	o := m.options
	kubeconfig, err := kube.EncodeConfigs(map[string]*rest.Config{name: config}, name)
	if err != nil {
		return process.Command{}, err
	}
	path := filepath.Join(o.Guard.Dir(), name+".kubeconfig")
	if err := os.WriteFile(path, kubeconfig, 0o600); err != nil {
		return process.Command{}, err
	}
	// The collector restarts, perhaps after a test has changed the folder that
	// the binary's path and the caller's flags are relative to.
	dir, _ := os.Getwd()
	log, err := o.Guard.NewLog(name)
	args := flags.Manager{Controllers: selection, Server: o.Cluster, Kubeconfig: path, Dir: o.Guard.Dir(), Secondary: secondary}.Args(o.Args)
	return process.Command{Path: o.Binary, Args: args, Dir: dir, Log: log, Out: o.Out, Err: o.Err}, err
}

func (m *Manager) background(run func()) {
	m.running.Add(1)
	go func() {
		defer m.running.Done()
		run()
	}()
}

func (m *Manager) startOthers(ctx, lifetime context.Context, selection controllers.Selection) error {
	command, err := m.command("kube-controller-manager", selection, m.options.Others, false)
	if err != nil {
		return err
	}
	p, err := m.options.Guard.Start(command)
	if err != nil {
		return err
	}
	if err = awaitControllers(ctx, p, selection); err == nil {
		err = AwaitSetUp(ctx, m.options.Client, selection, m.options.Logger)
	}
	if err != nil {
		p.Kill()
		return err
	}
	m.background(func() {
		select {
		case <-lifetime.Done():
		case <-p.Done():
		}
		if !p.Exited() {
			p.Kill()
			return
		}
		m.mu.Lock()
		defer m.mu.Unlock()
		m.othersErr = p.ExitError()
		m.options.Logger.Error(m.othersErr, "kube-controller-manager has died; namespaces and volume claims will not finish deleting")
	})
	return nil
}

func (m *Manager) startCollector(ctx, lifetime context.Context, selection controllers.Selection, secondary bool) error {
	command, err := m.command("kube-controller-manager-gc", selection, m.options.Collector, secondary)
	if err != nil {
		return err
	}
	c := newCollector(m.options, selection, command)
	m.collector = c
	informer := c.crds.informer(m.options.Client, c.crdChanged)
	m.background(func() { informer.RunWithContext(logr.NewContext(lifetime, logr.Discard())) })
	if kube.Poll(ctx, func() (bool, error) { return informer.HasSynced(), nil }) != nil {
		return fmt.Errorf("list the CustomResourceDefinitions, which takes an administrator's config: %w", context.Cause(ctx))
	}
	m.background(func() { c.supervise(lifetime) })
	// A suite serves its webhooks only after Start, so a stall is logged and no error.
	if err := c.await(ctx); !errors.As(err, &stallError{}) {
		return err
	}
	return nil
}

// Stop ends the processes. It reports one that had died by itself.
func (m *Manager) Stop() error {
	m.stop()
	m.running.Wait()
	err := m.othersErr
	if m.collector != nil {
		err = errors.Join(err, m.collector.death)
	}
	return err
}

var errNoCollector = errors.New("the garbage collector is not among the controllers; add +gc to KCM_CONTROLLERS")

// PauseCollector returns once the garbage collector has stopped.
func (m *Manager) PauseCollector() error {
	if m.collector == nil {
		return errNoCollector
	}
	return m.collector.pause()
}

// ResumeCollector returns once the garbage collector works again.
func (m *Manager) ResumeCollector(ctx context.Context) error {
	if m.collector == nil {
		return errNoCollector
	}
	ctx, cancel := kube.WithDefaultTimeout(ctx, m.options.Timeout)
	defer cancel()
	m.collector.resume()
	return m.collector.await(ctx)
}

// Status tells what a selected controller is doing.
func (m *Manager) Status(controller string) controllers.Status {
	if controller == controllers.GarbageCollector && m.collector != nil {
		return m.collector.status()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.othersErr != nil {
		return controllers.Status{State: controllers.Dead, Cause: m.othersErr}
	}
	return controllers.Status{}
}
