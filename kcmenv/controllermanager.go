package kcmenv

import (
	"cmp"
	"context"
	"errors"
	"io"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// ControllerManager runs kube-controller-manager, with no open port and no leader election.
// The zero value is ready to use.
//
// An [Environment] starts and stops its own ControllerManager. You can also use one by
// itself, with an API server that something else started.
type ControllerManager struct {
	// Controllers chooses the controllers to run. The default is namespace,
	// garbage-collector and pvc-protection. With simulated nodes, the default also includes
	// the "storage" and "workloads" presets and the endpoint controllers.
	//
	// Plain names replace the default, "+name" adds to it, and "-name" removes from it. A
	// name may also be "default", "*", "none", or one of the presets "accounts", "storage"
	// and "workloads". KCM_CONTROLLERS is applied on top of this list.
	Controllers []string

	// Path is the path of the kube-controller-manager binary. It defaults to
	// TEST_ASSET_KUBE_CONTROLLER_MANAGER, then to the binary in the asset folder, and then
	// to a downloaded one that matches the API server's version. Start fills it in.
	Path string

	// Out and Err, if set, receive a copy of kube-controller-manager's standard output and
	// standard error.
	Out, Err io.Writer

	args  *Arguments
	state *managerLifecycle
}

// managerLifecycle is a ControllerManager's private state.
type managerLifecycle struct {
	gate
	// givenPath is what Path was before Start set it to filledPath.
	givenPath, filledPath string
	// home is the cluster of the enclosing Environment, while that is running. alone is the cluster
	// that Start made for an API server that something else started. gate.mu guards both.
	home, alone *cluster.Cluster
}

func (m *ControllerManager) lifecycle() *managerLifecycle { return allocate(&m.state) }

func (l *managerLifecycle) clusters() (home, alone *cluster.Cluster) {
	l.locked(func() { home, alone = l.home, l.alone })
	return home, alone
}

// running reports whether controllers have been started and not yet stopped.
func (l *managerLifecycle) running() bool {
	home, alone := l.clusters()
	return alone != nil || home != nil && home.Features().Binary != ""
}

// withCollector calls do with the cluster whose garbage collector this ControllerManager pauses.
func (l *managerLifecycle) withCollector(do func(*cluster.Cluster) error) error {
	home, alone := l.clusters()
	if home == nil && alone == nil {
		return backend.ErrNoManager
	}
	c := cmp.Or(alone, home)
	c.BeforeUse()
	return do(c)
}

func (l *managerLifecycle) stopAlone() error {
	var alone *cluster.Cluster
	if l.locked(func() { alone, l.alone = l.alone, nil }); alone == nil {
		return nil
	}
	return alone.Stop()
}

func (m *ControllerManager) fillPath(c *cluster.Cluster) {
	l := m.lifecycle()
	l.givenPath = m.Path
	m.Path = cmp.Or(c.Features().Binary, m.Path)
	l.filledPath = m.Path
}

// restorePath undoes fillPath, unless the caller has set Path since.
func (m *ControllerManager) restorePath() {
	l := m.lifecycle()
	if m.Path == l.filledPath {
		m.Path = l.givenPath
	}
	l.givenPath, l.filledPath = "", ""
}

// Configure returns the extra flags for kube-controller-manager, for the caller to change
// before Start. They override the flags that kcmenv sets.
func (m *ControllerManager) Configure() *Arguments {
	if m.args == nil {
		m.args = envtest.EmptyArguments()
	}
	return m.args
}

// Start runs the controllers against the API server that cfg points to, and returns once
// they are working. cfg must have administrator rights. ctx limits only the start, and not
// how long the controllers run.
//
// If the ControllerManager belongs to a running Environment and cfg is that Environment's Config,
// Start brings the controllers back as they were before Stop.
//
// An existing cluster has its own controllers. So Start does nothing if USE_EXISTING_CLUSTER is
// true, and returns an error for the cluster of an Environment that has UseExistingCluster set. If the
// kcmenv command runs any other API server, Start runs only the controllers that it lacks.
func (m *ControllerManager) Start(ctx context.Context, cfg *rest.Config) error {
	l := m.lifecycle()
	ctx, leave := l.enterStart(ctx)
	defer leave()
	if l.running() {
		return backend.ErrRunning
	} else if cfg == nil {
		return errors.New("the config is nil; pass the one that starting the API server returned")
	}
	home, _ := l.clusters()
	atHome := home != nil && home.Serves(cfg)
	if !atHome {
		m.restorePath()
	}
	settings, err := config.Read(m.fields())
	switch {
	case err != nil:
		return err
	case settings.Mode == config.Existing && (!atHome || home.Existing()):
		logging.New().Info("USE_EXISTING_CLUSTER is set, so the cluster's own controllers are relied on")
		return nil
	case atHome:
		err := home.StartControllers(ctx, settings)
		if err == nil && m.Path == "" {
			m.fillPath(home)
		}
		return err
	}
	alone, err := cluster.Start(ctx, settings, plane.New(envtest.Environment{Config: cfg}, nil))
	if err != nil {
		return err
	}
	if len(alone.Features().Controllers) == 0 {
		return alone.Stop() // No controller was chosen.
	}
	m.fillPath(alone)
	l.locked(func() { l.alone = alone })
	return nil
}

// Stop stops the controllers. It returns an error if one of their processes had already
// died. It may be called at any time, and more than once.
func (m *ControllerManager) Stop() error {
	l := m.lifecycle()
	defer l.enterStop()()
	if home, alone := l.clusters(); home != nil && alone == nil {
		return home.StopControllers()
	}
	return l.stopAlone()
}

// PauseGC pauses the garbage collector, so that a test can inspect half-deleted objects.
// The other controllers keep running. On a cluster that the kcmenv command runs, the pause
// also ends when the Environment is stopped or this process exits.
func (m *ControllerManager) PauseGC() error {
	return m.lifecycle().withCollector(func(c *cluster.Cluster) error { return c.PauseCollector(context.Background()) })
}

// ResumeGC undoes PauseGC, and returns once the garbage collector is working again. If a
// conversion webhook blocks the garbage collector, the error names the webhook.
func (m *ControllerManager) ResumeGC(ctx context.Context) error {
	return m.lifecycle().withCollector(func(c *cluster.Cluster) error { return c.ResumeCollector(ctx) })
}
