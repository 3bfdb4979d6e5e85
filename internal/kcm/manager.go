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
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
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

	// Establisher is nil unless this process establishes the CRDs. Audit is nil unless kcmenv
	// configured the API server's audit log.
	Establisher *Establisher
	Audit       *audit.Log

	Guard *process.Guard
	// Timeout is how long a start may go without progress.
	Timeout time.Duration
	Logger  *logging.Logger
}

// A Manager runs the kube-controller-manager processes.
type Manager struct {
	options   Options
	collector *collector
	others    *program
	progress  progress

	stop    context.CancelFunc
	running sync.WaitGroup
	// started is set once Start has succeeded. Until then, a process's death is Start's
	// error, and is not logged.
	started atomic.Bool
}

// Start starts the controllers, and returns once they work.
func Start(ctx context.Context, o Options) (*Manager, error) {
	collecting, others := o.Controllers.Split()
	m := &Manager{options: o}
	var err error
	if !others.Empty() {
		m.others, err = newProgram(o, "kube-controller-manager", others, o.Others)
	}
	if !collecting.Empty() && err == nil {
		var p *program
		p, err = newProgram(o, "kube-controller-manager-gc", collecting, o.Collector)
		m.collector = newCollector(p, &m.progress)
	}
	if err != nil {
		return nil, err
	}
	ctx, cancel := m.progress.patient(ctx, o.Timeout, fmt.Errorf("%w after %s without progress; %s", errNotReady, o.Timeout, cure.RaiseTimeout))
	defer cancel()
	if err := m.start(ctx); err != nil {
		_ = m.Stop() // Stop's error could only repeat err.
		return nil, err
	}
	m.started.Store(true)
	return m, nil
}

func (m *Manager) start(ctx context.Context) error {
	lifetime, stop := context.WithCancel(context.Background())
	m.stop = stop
	listed := m.followCRDs(lifetime)
	group, ctx := errgroup.WithContext(ctx)
	if m.others != nil {
		group.Go(func() error {
			m.supervise(lifetime, m.others, m.others.runOthers, "namespaces and volume claims will not finish deleting")
			if err := m.others.awaitStart(ctx); err != nil {
				return err
			}
			return awaitSetUp(ctx, m.options.Client, m.others.selection, m.options.Logger)
		})
	}
	if m.collector != nil {
		group.Go(func() error {
			if err := listed(ctx); err != nil {
				return fmt.Errorf("list the CustomResourceDefinitions, which takes an administrator's config: %w", err)
			}
			m.supervise(lifetime, m.collector.program, m.collector.run, "no garbage will be collected")
			// A suite serves its webhooks only after Start, so a failing conversion webhook is
			// logged but does not fail Start.
			if err := m.collector.awaitStart(ctx); !errors.As(err, &stallError{}) {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}

// followCRDs watches the CRDs and tells the collector of changes. The function that it returns
// waits until they have first been listed. When the API server goes down, followCRDs restarts both
// processes, which would otherwise back off for up to a minute after it is back.
func (m *Manager) followCRDs(lifetime context.Context) (listed func(context.Context) error) {
	first := make(chan error, 1)
	if m.collector != nil && m.options.Establisher != nil {
		m.options.Establisher.setGate(func(ctx context.Context, crd types.UID) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(lifetime, cancel)()
			m.collector.awaitAware(ctx, crd)
		})
		m.background(func() { m.collector.takeTurns(lifetime) })
	}
	m.background(func() {
		kube.FollowCRDs(lifetime, m.options.Client, func(definition *apiextensionsv1.CustomResourceDefinition, gone bool) {
			if m.collector != nil {
				m.collector.observe(definition, gone)
			}
		}, func(err error) {
			if kube.Unreachable(err) {
				for _, p := range m.programs() {
					p.Restart()
				}
			} else if (err == nil || kube.Refused(err)) && len(first) == 0 {
				first <- err
			}
		})
	})
	return func(ctx context.Context) error {
		select {
		case err := <-first:
			return err
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *Manager) programs() (programs []*program) {
	if m.others != nil {
		programs = append(programs, m.others)
	}
	if m.collector != nil {
		programs = append(programs, m.collector.program)
	}
	return programs
}

func (m *Manager) supervise(lifetime context.Context, p *program, run func(context.Context) error, consequence string) {
	m.background(func() {
		retrying := func(exit error) {
			m.options.Logger.Info("kube-controller-manager failed to start; trying again", "reason", exit.Error())
		}
		if death := p.Supervise(lifetime, run, retrying); death != nil && m.started.Load() {
			m.options.Logger.Error(death, "kube-controller-manager has died; "+consequence)
		}
	})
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
	for _, p := range m.programs() {
		deaths = append(deaths, p.Death())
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

// ResumeCollector returns once the garbage collector works again.
func (m *Manager) ResumeCollector(ctx context.Context) error {
	if m.collector == nil {
		return errNoCollector
	}
	if _, limited := ctx.Deadline(); !limited {
		var cancel context.CancelFunc
		ctx, cancel = m.progress.patient(ctx, m.options.Timeout, context.DeadlineExceeded)
		defer cancel()
	}
	m.collector.resume()
	if err := m.collector.AwaitReady(ctx); err != nil {
		return fmt.Errorf("wait for the garbage collector: %w", err)
	}
	return nil
}

// Status tells what a controller is doing.
func (m *Manager) Status(controller string) controllers.Status {
	for _, p := range m.programs() {
		if p.selection.Has(controller) {
			return p.Status()
		}
	}
	return controllers.Status{Controller: controller, State: controllers.Off}
}
