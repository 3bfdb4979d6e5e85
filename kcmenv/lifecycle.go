package kcmenv

import (
	"cmp"
	"context"
	"errors"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// lifecycle is an Environment's private state.
type lifecycle struct {
	gate
	// plane is the control plane of the last Start, whether or not that succeeded.
	// gate.busy guards it.
	plane *plane.Plane

	// gate.mu guards these fields.
	extras  config.Extras
	cluster *cluster.Cluster
	envtest *envtest.Environment
}

func (e *Environment) lifecycle() *lifecycle { return allocate(&e.state) }

func init() {
	access.Cluster = func(e access.Environment) (*cluster.Cluster, error) { return e.(*Environment).running() }
	access.SetExtras = func(e access.Environment, extras config.Extras) {
		l := e.(*Environment).lifecycle()
		l.locked(func() { l.extras = extras })
	}
}

// Start starts etcd and the API server, installs the CRDs and webhooks, and starts the
// controllers. Once those are working, it returns a config with administrator rights.
// Missing binaries are downloaded first. If Start fails, nothing is left running.
func (e *Environment) Start() (*rest.Config, error) {
	return e.StartContext(context.Background())
}

// StartContext is like Start, but gives up when ctx ends. After it has returned, ctx has no
// effect on the cluster.
func (e *Environment) StartContext(ctx context.Context) (*rest.Config, error) {
	l := e.lifecycle()
	ctx, leave := l.enterStart(ctx)
	defer leave()
	if _, err := e.running(); err == nil && !l.plane.Halted() {
		return nil, errors.New("the environment is already running; Stop it first")
	}
	// As in envtest, a caller may Start again after calling only ControlPlane.Stop, so
	// clean up whatever the last Start left.
	if err := e.stop(false); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	manager := e.ControllerManager.lifecycle()
	if manager.running() {
		return nil, backend.ErrRunning
	}

	c, err := e.startCluster(ctx)
	if l.plane.FellOver() {
		c, err = e.startCluster(ctx)
	}
	if err != nil {
		return nil, err
	}
	e.ControllerManager.fillPath(c)
	fields := l.plane.Fields()
	l.locked(func() { l.cluster, l.envtest = c, &fields })
	manager.locked(func() { manager.home = c })
	return e.Config, nil
}

// startCluster makes one attempt on a new plane, and fills in the fields. The caller must hold gate.busy.
func (e *Environment) startCluster(ctx context.Context) (*cluster.Cluster, error) {
	l := e.lifecycle()
	var fields envtest.Environment
	copyFields(&fields, *e)
	l.plane = plane.New(fields, l.plane)
	copyFields(e, l.plane.Fields())
	defer func() {
		l.plane.Seal()
		copyFields(e, l.plane.Fields())
	}()
	e.ControllerManager.restorePath()
	cfg, err := config.Read(e.fields(l.extras))
	if err != nil {
		return nil, err
	}
	return cluster.Start(ctx, cfg, l.plane)
}

// Stop stops the processes and removes their temporary files. It returns an error if a process had
// already died. If ARTIFACTS is set, Stop first exports the logs to a new folder there.
//
// Stop may be called at any time, and more than once. The Environment can then be started again.
func (e *Environment) Stop() error {
	defer e.lifecycle().enterStop()()
	return e.stop(e.CRDInstallOptions.CleanUpAfterUse)
}

// stop does the work of Stop. The caller must hold gate.busy.
func (e *Environment) stop(uninstallCRDs bool) error {
	l, manager := e.lifecycle(), e.ControllerManager.lifecycle()
	var c *cluster.Cluster
	if l.locked(func() { c, l.cluster = l.cluster, nil }); c == nil {
		return nil
	}
	c.BeforeUse()
	defer manager.enterStop()()
	manager.locked(func() { manager.home = nil })
	l.plane.SetCleanUp(uninstallCRDs)
	return errors.Join(manager.stopAlone(), c.Stop())
}

// AddUser provisions a user, and returns a way to connect as that user. base supplies client
// settings such as QPS, and may be nil. If a Start is in progress, AddUser waits for it.
func (e *Environment) AddUser(user User, base *rest.Config) (*AuthenticatedUser, error) {
	// The lock also serializes calls of AddUser, since envtest's CA is not safe for concurrent use.
	l := e.lifecycle()
	l.busy.Lock()
	defer l.busy.Unlock()
	if l.cluster == nil || l.cluster.Existing() {
		return e.ControlPlane.AddUser(user, base)
	}
	added, err := e.ControlPlane.AddUser(user, l.cluster.Observed(cmp.Or(base, &rest.Config{})))
	if err == nil {
		added.Config() // The first call reads the API server's fields, which a later Start changes.
	}
	return added, err
}

// Envtest returns the [envtest.Environment] of the last successful Start, or nil if there
// has been none. It is for helper functions that need to read one. Do not start or stop it.
func (e *Environment) Envtest() (inner *envtest.Environment) {
	l := e.lifecycle()
	l.locked(func() { inner = l.envtest })
	return inner
}

func (e *Environment) running() (c *cluster.Cluster, _ error) {
	l := e.lifecycle()
	if l.locked(func() { c = l.cluster }); c == nil {
		return nil, errors.New("the environment is not running; call Start first")
	}
	c.BeforeUse()
	return c, nil
}

// ExportLogs writes files into dir: each process's log, the log of what the controllers
// deleted, and a list of what is still terminating and why. Credentials and the data of
// Secrets are left out. Call it before Stop.
//
// On a cluster that kcmenv did not start, it covers only the objects whose deletion a wait
// has timed out on, and the namespaces that kcmtest created.
func (e *Environment) ExportLogs(dir string) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.ExportLogs(dir)
}
