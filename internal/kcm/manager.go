// Package kcm runs kube-controller-manager beside an API server.
//
// The garbage collector (the "collector") runs in a process of its own. Only a restart makes it
// notice a new kind at once, and restarting the other controllers with it would reset the namespace
// controller's timers.
package kcm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// Options are what Start needs.
type Options struct {
	Binary      string
	Controllers controllers.Selection
	Server      flags.ServerFacts
	// Nodes is set if the cluster has simulated nodes.
	Nodes bool
	// Args, Out and Err are the caller's extra flags and output writers.
	Args     *envtest.Arguments
	Out, Err io.Writer

	// Client makes this package's own requests. Collector and Others hold the credentials of the
	// garbage collector's process and of the other controllers' process.
	Client            *kube.Client
	Collector, Others *rest.Config

	Establisher *Establisher
	Writes      *writes.Index

	Guard *process.Guard
	// Timeout is how long a start may go without progress.
	Timeout time.Duration
	Logger  *logging.Logger
}

// A Manager runs the kube-controller-manager processes.
type Manager struct {
	options Options
	// collector is nil if the garbage collector is not among the controllers.
	collector *collector
	// programs holds the processes, the collector's among them.
	programs []*program
	progress progress

	stop    context.CancelFunc
	running sync.WaitGroup
}

// A program is one of the two kube-controller-manager processes.
type program struct {
	*supervisor.Component
	selection controllers.Selection
}

// Start starts the controllers, and returns once they work.
func Start(ctx context.Context, o Options) (*Manager, error) {
	lifetime, stop := context.WithCancel(context.Background())
	m := &Manager{options: o, stop: stop}
	ctx, cancel := m.progress.patient(ctx, o.Timeout, fmt.Errorf("%w after %s without progress; %s", supervisor.ErrNotReady, o.Timeout, cure.RaiseTimeout))
	defer cancel()
	if err := m.start(ctx, lifetime); err != nil {
		_ = m.Stop() // Stop's error could only repeat err.
		return nil, err
	}
	return m, nil
}

func (m *Manager) start(ctx, lifetime context.Context) error {
	collecting, others := m.options.Controllers.Split()
	var starts []func(context.Context) error
	if !others.Empty() {
		p, err := m.addProgram("kube-controller-manager", others, m.options.Others, "namespaces and volume claims will not finish deleting")
		if err != nil {
			return err
		}
		starts = append(starts, func(ctx context.Context) error { return m.startOthers(ctx, p) })
	}
	if !collecting.Empty() {
		p, err := m.addProgram("kube-controller-manager-gc", collecting, m.options.Collector, "no garbage will be collected")
		if err != nil {
			return err
		}
		m.collector = newCollector(m.options, p, &m.progress)
		starts = append(starts, func(ctx context.Context) error { return m.startCollector(ctx, lifetime) })
	}
	group, ctx := errgroup.WithContext(ctx)
	for _, start := range starts {
		group.Go(func() error { return start(ctx) })
	}
	return group.Wait()
}

// addProgram prepares a process that acts as config's user.
func (m *Manager) addProgram(name string, selection controllers.Selection, config *rest.Config, consequence string) (*program, error) {
	o := m.options
	secondary := selection.Has(controllers.GarbageCollector) && len(selection.Names()) < len(o.Controllers.Names())
	component, err := supervisor.NewComponent(supervisor.Spec{
		Program: binaries.ControllerManager, Name: name, Consequence: consequence,
		Binary: o.Binary, Out: o.Out, Err: o.Err,
		Args: func(kubeconfig string) []string {
			return flags.Manager{Controllers: selection, Server: o.Server, Kubeconfig: kubeconfig, Dir: o.Guard.Dir(), Secondary: secondary, Nodes: o.Nodes}.Args(o.Args)
		},
		Config: config, Client: o.Client, Guard: o.Guard, Logger: o.Logger,
	})
	if err != nil {
		return nil, err
	}
	p := &program{Component: component, selection: selection}
	m.programs = append(m.programs, p)
	return p, nil
}

func (m *Manager) startOthers(ctx context.Context, p *program) error {
	run := supervisor.Run{AwaitReady: func(ctx context.Context, running *process.Process) error {
		return awaitControllers(ctx, running, p.selection)
	}}
	p.Start(func(context.Context) supervisor.Run { return run })
	if err := p.AwaitStart(ctx); err != nil {
		return err
	}
	return awaitSetUp(ctx, m.options.Client, p.selection, m.options.Logger)
}

func (m *Manager) startCollector(ctx, lifetime context.Context) error {
	m.options.Establisher.setGate(func(ctx context.Context, crd types.UID) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(lifetime, cancel)()
		m.collector.awaitAware(ctx, crd)
	})
	m.background(func() { m.collector.takeTurns(lifetime) })
	if err := m.followCRDs(ctx, lifetime); err != nil {
		return fmt.Errorf("list the CustomResourceDefinitions, which takes an administrator's config: %w", err)
	}
	m.collector.Start(m.collector.prepare)
	// A suite serves its webhooks only after Start, so a failing conversion webhook is
	// logged but does not fail Start.
	if err := m.collector.AwaitStart(ctx); !errors.As(err, &stallError{}) {
		return err
	}
	return nil
}

// followCRDs tells the collector of each change to the CRDs. It returns once they have first been listed.
func (m *Manager) followCRDs(ctx, lifetime context.Context) error {
	watch := m.options.Establisher.watch
	if watch == nil {
		watch = newCRDWatch()
		m.background(func() {
			watch.run(lifetime, m.options.Client, func(*apiextensionsv1.CustomResourceDefinition, bool) {})
		})
	}
	if err := watch.subscribe(ctx, m.collector.observe); err != nil {
		return err
	}
	m.background(func() {
		<-lifetime.Done()
		watch.unsubscribe()
	})
	return nil
}

func (m *Manager) background(run func()) {
	m.running.Add(1)
	go func() {
		defer m.running.Done()
		run()
	}()
}

// Stop ends the processes. It returns an error for any that had died by itself.
func (m *Manager) Stop() error {
	m.stop()
	m.running.Wait()
	var deaths []error
	for _, p := range m.programs {
		deaths = append(deaths, p.Stop())
	}
	return errors.Join(deaths...)
}

var errNoCollector = errors.New("the garbage collector is not among the controllers; add +gc to KCM_CONTROLLERS")

// PauseCollector returns once the garbage collector has stopped.
func (m *Manager) PauseCollector() error {
	if m.collector == nil {
		return errNoCollector
	}
	return m.collector.Pause()
}

// ResumeCollector ends a pause, and returns at once.
func (m *Manager) ResumeCollector() error {
	if m.collector == nil {
		return errNoCollector
	}
	m.collector.resume()
	return nil
}

// AwaitCollector returns once the garbage collector, which has been resumed, works.
func (m *Manager) AwaitCollector(ctx context.Context) error {
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = m.progress.patient(ctx, m.options.Timeout, context.DeadlineExceeded)
		defer cancel()
	}
	if err := m.collector.AwaitReady(ctx); err != nil {
		return fmt.Errorf("wait for the garbage collector: %w", err)
	}
	return nil
}

// Status tells what a controller is doing.
func (m *Manager) Status(controller string) controllers.Status {
	for _, p := range m.programs {
		if p.selection.Has(controller) {
			return p.Status()
		}
	}
	return controllers.Status{Controller: controller, State: controllers.Off}
}
