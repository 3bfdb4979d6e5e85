package kcmenv

import (
	"context"
	"errors"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// lifecycle is what an Environment holds.
type lifecycle struct {
	gate
	// plane is that of the last Start, whether or not it succeeded. It needs the gate.
	plane *plane.Plane

	// These need the gate's mu.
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

// Start starts etcd and the API server, installs the CRDs and webhooks, starts the
// controllers, and returns an administrator's config once they work. Binaries
// that are missing are fetched first. If it fails, nothing is left running.
func (e *Environment) Start() (*rest.Config, error) {
	return e.StartContext(context.Background())
}

// StartContext is Start that gives up when ctx ends. Once it has returned, ctx
// no longer matters.
func (e *Environment) StartContext(ctx context.Context) (*rest.Config, error) {
	l := e.lifecycle()
	ctx, leave := l.enterStart(ctx)
	defer leave()
	if _, err := e.running(); err == nil && !l.plane.Halted() {
		return nil, errors.New("the environment is already running; Stop it first")
	}
	// As in envtest, ControlPlane.Stop is enough before another Start.
	if err := e.stop(false); err != nil {
		return nil, err
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	manager := e.ControllerManager.lifecycle()
	if manager.running() {
		return nil, errManagerRunning
	}

	var fields envtest.Environment
	copyFields(&fields, *e)
	l.plane = plane.New(fields, l.plane)
	copyFields(e, l.plane.Fields())
	manager.filled.Revert()
	cfg, err := config.Read(e.fields(l.extras))
	var c *cluster.Cluster
	if err == nil {
		c, err = cluster.Start(ctx, cfg, l.plane)
	}
	l.plane.Seal()
	fields = l.plane.Fields()
	copyFields(e, fields)
	if err != nil {
		return nil, err
	}
	e.ControllerManager.fillPath(c)
	l.locked(func() { l.cluster, l.envtest = c, &fields })
	if !c.Existing() {
		manager.locked(func() { manager.host = c })
	} else {
		manager.locked(func() { manager.attached = c })
	}
	return e.Config, nil
}

// Stop ends the processes and removes their temporary files, and reports any process
// that had died. Under ARTIFACTS it exports the logs first. It may be called at any
// time, any number of times, and Start works again after it.
func (e *Environment) Stop() error {
	defer e.lifecycle().enterStop()()
	return e.stop(e.CRDInstallOptions.CleanUpAfterUse)
}

// stop needs the gate.
func (e *Environment) stop(uninstallCRDs bool) error {
	l, manager := e.lifecycle(), e.ControllerManager.lifecycle()
	var c *cluster.Cluster
	if l.locked(func() { c, l.cluster = l.cluster, nil }); c == nil {
		return nil
	}
	defer manager.enterStop()()
	manager.locked(func() { manager.host, manager.attached = nil, nil })
	l.plane.SetCleanUp(uninstallCRDs)
	return errors.Join(manager.stopAlone(), c.Stop())
}

// AddUser provisions a user, and returns a way to connect as that user. base may
// be nil, or give settings such as QPS. It waits for a Start that is under way.
func (e *Environment) AddUser(user User, base *rest.Config) (*AuthenticatedUser, error) {
	// envtest's CA is not safe for concurrent use either.
	l := e.lifecycle()
	l.busy.Lock()
	defer l.busy.Unlock()
	added, err := e.ControlPlane.AddUser(user, base)
	if err == nil && l.cluster != nil && !l.cluster.Existing() {
		added.Config() // The first call reads the API server's fields, which a later Start changes.
	}
	return added, err
}

// Envtest returns the [envtest.Environment] of the last successful Start, for
// helpers that read one, or nil before that. Do not start or stop it.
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
	return c, nil
}

// ExportLogs writes into dir each process's log, the record of what the
// controllers deleted, and what is still terminating and why. It leaves out
// credentials and the data of Secrets. Call it before Stop. On a cluster that kcmenv did not
// start, it covers only what a wait has timed out on, and the namespaces from kcmtest.
func (e *Environment) ExportLogs(dir string) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.ExportLogs(dir)
}
