package kcmenv

import (
	"cmp"
	"context"
	"errors"
	"io"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/ledger"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// ControllerManager runs kube-controller-manager, with no port open and no leader
// election. The zero value works. An [Environment] starts and stops its own; one
// also runs alone, beside an API server that something else started.
type ControllerManager struct {
	// Controllers is the base list, on top of which KCM_CONTROLLERS is applied.
	// Bare names replace the default of namespace, garbage-collector and
	// pvc-protection; "+name" adds and "-name" removes. A name may also be
	// "default", "*", "none", or a preset: "accounts", "storage" or "workloads".
	// With simulated nodes, the default also has the last two, and the endpoint controllers.
	Controllers []string

	// Path is the binary. It defaults to TEST_ASSET_KUBE_CONTROLLER_MANAGER, then to
	// one in the asset folder, and then to a fetched one that matches the API
	// server. Start fills it in.
	Path string

	// Out and Err receive a copy of the output.
	Out, Err io.Writer

	args  *Arguments
	state *managerLifecycle
}

// managerLifecycle is what a ControllerManager holds.
type managerLifecycle struct {
	gate
	// filled has Path.
	filled ledger.Ledger
	// host is the cluster of its Environment while that runs, and alone is one that
	// it made for somebody else's API server. They need the gate's mu.
	host, alone *cluster.Cluster
	// attached takes the place of host if that is an existing cluster, whose controllers it cannot start or stop.
	attached *cluster.Cluster
}

var errManagerRunning = errors.New("the controller manager is already running; Stop it first")

func (m *ControllerManager) lifecycle() *managerLifecycle { return allocate(&m.state) }

func (l *managerLifecycle) clusters() (host, alone *cluster.Cluster) {
	l.locked(func() { host, alone = l.host, l.alone })
	return host, alone
}

// running reports whether it has started controllers that have not been stopped.
func (l *managerLifecycle) running() bool {
	host, alone := l.clusters()
	return alone != nil || host != nil && host.Manager() != nil
}

// collector returns nil if no controllers run that it has a say in.
func (l *managerLifecycle) collector() attach.Collector {
	var c *cluster.Cluster
	if l.locked(func() { c = cmp.Or(l.alone, l.host, l.attached) }); c == nil {
		return nil
	}
	return c.Collector()
}

func (l *managerLifecycle) stopAlone() error {
	var alone *cluster.Cluster
	if l.locked(func() { alone, l.alone = l.alone, nil }); alone == nil {
		return nil
	}
	return alone.Stop()
}

func (m *ControllerManager) fillPath(c *cluster.Cluster) {
	filled := &m.lifecycle().filled
	ledger.Watch(filled, &m.Path)
	m.Path = cmp.Or(c.ManagerBinary(), m.Path)
	filled.Seal()
}

// Configure returns the flags to pass, which win over kcmenv's own.
func (m *ControllerManager) Configure() *Arguments {
	if m.args == nil {
		m.args = envtest.EmptyArguments()
	}
	return m.args
}

// Start runs the controllers against the API server of cfg, which must be an
// administrator's, and returns once they work. ctx bounds only the start.
//
// Given the Config of its own running Environment, it brings the controllers back as
// they were before Stop. Otherwise it does nothing if USE_EXISTING_CLUSTER is true,
// as that cluster has its own. Beside an API server of the kcmenv command's, it starts
// only the controllers that do not run there already.
func (m *ControllerManager) Start(ctx context.Context, cfg *rest.Config) error {
	l := m.lifecycle()
	ctx, leave := l.enterStart(ctx)
	defer leave()
	if l.running() {
		return errManagerRunning
	} else if cfg == nil {
		return errors.New("the config is nil; pass the one that starting the API server returned")
	}
	host, _ := l.clusters()
	atHome := host != nil && host.Serves(cfg)
	if !atHome {
		l.filled.Revert()
	}
	settings, err := config.Read(m.fields())
	switch {
	case err != nil:
		return err
	case atHome:
		if err = host.StartControllers(ctx, settings); err == nil && m.Path == "" {
			m.fillPath(host)
		}
		return err
	case settings.Host == config.Existing:
		logging.New().Info("USE_EXISTING_CLUSTER is set, so the cluster's own controllers are relied on")
		return nil
	}
	alone, err := cluster.Start(ctx, settings, plane.New(envtest.Environment{Config: cfg}, nil))
	if err != nil {
		return err
	} else if alone.Collector() == nil {
		return alone.Stop() // No controller was chosen.
	}
	m.fillPath(alone)
	l.locked(func() { l.alone = alone })
	return nil
}

// Stop ends the controllers, and reports a process that had died by itself. It
// may be called at any time, any number of times.
func (m *ControllerManager) Stop() error {
	l := m.lifecycle()
	defer l.enterStop()()
	if host, alone := l.clusters(); host != nil && alone == nil {
		return host.StopControllers()
	}
	return l.stopAlone()
}

var errNoManager = errors.New("no controller manager is running: it is not started, KCM_CONTROLLERS is none, or the cluster is an existing one that the kcmenv command did not start")

// PauseGC stops garbage collection, so that a test can look at half-deleted
// state. The other controllers go on. On a cluster of the kcmenv command's, the
// pause ends with Stop, or with this process.
func (m *ControllerManager) PauseGC() error {
	if collector := m.lifecycle().collector(); collector != nil {
		return collector.PauseCollector()
	}
	return errNoManager
}

// ResumeGC undoes PauseGC, and returns when collection works again. If a
// conversion webhook holds the collector up, the error names it.
func (m *ControllerManager) ResumeGC(ctx context.Context) error {
	if collector := m.lifecycle().collector(); collector != nil {
		return collector.ResumeCollector(ctx)
	}
	return errNoManager
}
