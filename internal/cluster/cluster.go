// Package cluster combines a control plane (etcd and the API server, from package plane)
// with what runs beside it, such as the controllers and the simulated nodes.
//
// Starting a cluster is a list of steps, which depends on how much of the cluster kcmenv
// runs (see config.Mode). A step that creates something pushes its clean-up onto a stack,
// and both Stop and a failed start unwind that stack.
//
// A cluster that the kcmenv command runs is a host: other processes can attach to it as
// guests. See package attach.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/report"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// A Cluster is the running state behind an Environment, a ControllerManager that is used by
// itself, or an invocation of the kcmenv command.
type Cluster struct {
	config config.Config
	// plane is nil for a cluster that Inject runs.
	plane   *plane.Plane
	logger  *logging.Logger
	log     *audit.Log
	record  *deletions.Record
	denials *rbac.Denials
	writes  *writes.Index
	audit   plane.Audit
	// namespaces tracks the namespaces that kcmtest has created.
	namespaces report.Namespaces
	// cleanups are run by Stop, in reverse order.
	cleanups []func() error
	// started is closed once the controllers work.
	started chan struct{}

	// The steps of Start set these.
	paths           map[string]string
	serverVersion   binaries.Version
	schedulerBinary string
	chosen          choice
	guard           *process.Guard
	server          plane.Server
	client          *kube.Client
	scheme          *runtime.Scheme
	reporter        *report.Reporter
	establisher     *kcm.Establisher
	// guest is nil unless another kcmenv process runs the cluster.
	guest    *attach.Guest
	nodes    nodes.Nodes
	finisher *sweep.Sweeper
	baseline sweep.Baseline

	mu sync.Mutex
	// running can change after Start, because a test may stop and restart the controllers.
	running running
	// explained holds the objects whose deletion a wait has timed out on, with the causes.
	// It is filled only on a cluster that kcmenv did not start, for ExportLogs.
	explained []explain.Explained
}

func newCluster(cfg config.Config, p *plane.Plane) *Cluster {
	c := &Cluster{config: cfg, plane: p, logger: cmp.Or(cfg.Logger, logging.New()), nodes: nodes.None{}, establisher: &kcm.Establisher{}, started: make(chan struct{})}
	c.observe(audit.Absent(errors.New("this is an existing cluster, whose audit log kcmenv does not have")))
	return c
}

// Start starts the parts of a cluster that cfg.Mode calls for. If it fails, nothing is left running.
func Start(ctx context.Context, cfg config.Config, p *plane.Plane) (*Cluster, error) {
	c := newCluster(cfg, p)
	steps := map[config.Mode][]step{
		config.Own:      {c.readManifests, c.findBinaries, c.makeGuard, c.startPlane, c.connect, c.startEstablisher, c.startNodes, c.install, c.startOwnControllers, c.awaitScheduler, c.startFinisher, c.offer},
		config.Existing: {c.readManifests, c.makeGuard, c.attach, c.connect, c.findHost, c.joinHost, c.meetExisting, c.install, c.takeGuestsBaseline},
		config.Alone:    {c.makeGuard, c.attach, c.connect, c.findHost, c.startAlone},
		config.Visited:  {c.makeGuard, c.attach, c.connect, c.learnVersion, c.findHost, c.joinHost},
	}
	if err := take(ctx, steps[cfg.Mode]...); err != nil {
		return nil, errors.Join(err, c.Stop())
	}
	c.reporter = &report.Reporter{Cluster: c.explainer(), Log: c.log, Guard: c.guard, Logger: c.logger, Namespaces: &c.namespaces}
	if c.guest != nil {
		c.reporter.Others = c.guest.OtherNamespaces
	}
	close(c.started)
	return c, nil
}

type step func(context.Context) error

// take runs the steps in order, until one fails or ctx ends.
func take(ctx context.Context, steps ...step) error {
	for _, step := range steps {
		if err := step(ctx); ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
			return errors.Join(ctx.Err(), err)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// Stop undoes whatever Start has done so far. It runs every clean-up, even if some fail.
func (c *Cluster) Stop() error {
	c.exportArtifacts()
	errs := []error{c.StopControllers()}
	for _, cleanUp := range slices.Backward(c.cleanups) {
		errs = append(errs, cleanUp())
	}
	c.cleanups = nil
	return errors.Join(errs...)
}

func (c *Cluster) onStop(cleanUp func() error) { c.cleanups = append(c.cleanups, cleanUp) }

func neverFails(cleanUp func()) func() error {
	return func() error {
		cleanUp()
		return nil
	}
}

func (c *Cluster) readManifests(context.Context) error { return c.plane.ReadManifests() }

func (c *Cluster) makeGuard(context.Context) (err error) {
	if c.guard, err = process.NewGuard("", "kcmenv-"); err != nil {
		return fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	c.onStop(c.guard.Close)
	return nil
}

func (c *Cluster) planeOptions() plane.Options {
	return plane.Options{
		Config: c.config, Paths: c.paths, Version: c.serverVersion, Signer: c.chosen.selection.Has(controllers.CSRSigning),
		Guard: c.guard, Audit: c.audit, Logger: c.logger,
	}
}

func (c *Cluster) observe(log *audit.Log) {
	c.log, c.record, c.denials, c.writes = log, deletions.NewRecord(log, c.logger, c.config.Listener), rbac.NewDenials(log), writes.NewIndex(log)
}

func (c *Cluster) startPlane(ctx context.Context) (err error) {
	if c.audit, err = c.plane.OpenAudit(c.guard, c.logger); err != nil {
		return err
	}
	c.onStop(c.audit.Log.Close)
	c.onStop(c.plane.Stop)
	if c.server, err = c.plane.Start(ctx, c.planeOptions()); err != nil {
		return err
	}
	c.observe(c.audit.Log)
	c.server.Admin = c.record.Explaining(c.server.Admin)
	c.plane.SetConfig(c.server.Admin)
	return nil
}

func (c *Cluster) attach(context.Context) (err error) {
	c.server, err = c.plane.Attach(c.config.KubeContext)
	return err
}

func (c *Cluster) connect(ctx context.Context) (err error) {
	if c.client, err = kube.NewClient(c.server.Own); err != nil {
		return err
	}
	c.onStop(neverFails(c.client.Close))
	if c.config.Mode == config.Own || c.config.Mode == config.Injected {
		c.onStop(neverFails(c.record.Follow(c.client.FindOwner)))
	} else if c.config.Mode == config.Alone || c.config.Mode == config.Visited {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	if err = c.client.AwaitDefaultNamespace(ctx); err != nil && c.Existing() {
		return fmt.Errorf("reach the existing cluster at %s: %w; start it, or unset UseExistingCluster and USE_EXISTING_CLUSTER", c.server.Admin.Host, err)
	}
	return err
}

func (c *Cluster) startEstablisher(context.Context) error {
	if c.server.LeavesEstablishing {
		c.establisher = kcm.StartEstablisher(c.client)
		c.onStop(neverFails(c.establisher.Stop))
	}
	return nil
}

func (c *Cluster) install(ctx context.Context) error {
	c.onStop(c.plane.Uninstall)
	err := c.plane.Install(ctx, c.guard)
	c.scheme = c.plane.Fields().Scheme
	if c.guest != nil {
		err = errors.Join(err, c.answerForWebhooks())
	}
	return err
}

// startOwnControllers starts the controllers and takes the baseline, the list of objects that Reset
// keeps. It does both at once, because the controllers spend most of their start waiting.
func (c *Cluster) startOwnControllers(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	if len(c.config.Manager.Args.AsStrings(nil)) > 0 {
		// The caller's flags may make the controllers create service accounts or a lease.
		// Those belong in the baseline, so take it afterwards.
		group.SetLimit(1)
	}
	group.Go(func() error { return c.startChosenControllers(ctx) })
	group.Go(func() (err error) {
		c.baseline, err = sweep.TakeBaseline(ctx, c.client)
		return err
	})
	return group.Wait()
}

func (c *Cluster) startFinisher(context.Context) error {
	cluster := sweep.Cluster{Client: c.client, Status: c.status, PodsFirst: c.podsFirst, Writes: c.writes, Record: c.record, Nodes: c.nodes}
	c.finisher = sweep.New(cluster)
	c.onStop(neverFails(c.finisher.Stop))
	if c.config.FastNamespaceDeletion {
		c.finisher.WatchNamespaces()
	}
	if c.config.FinishPodDeletion {
		c.finisher.WatchPods()
	}
	return nil
}

func (c *Cluster) explainer() explain.Cluster {
	explainer := explain.Cluster{
		Client: c.client, Status: c.status, PodsFirst: c.podsFirst, Collector: c.server.CollectorUser, Manager: c.server.ManagerUser,
		Record: c.record, Denials: c.denials, Foreign: c.Foreign(), Fast: c.config.FastNamespaceDeletion, Nodes: c.config.HasNodes(),
	}
	if c.guest != nil {
		explainer.Fast, explainer.Nodes = c.guest.FastNamespaceDeletion, c.guest.Nodes > 0
	}
	// A stand-in explains stuck objects only at the end, when the suite has stopped serving
	// its webhooks. A dry run would then wrongly blame those webhooks.
	if c.config.Mode == config.Injected {
		explainer.MayProbe = never
	}
	return explainer
}

// Existing reports whether something else started the cluster and its controllers. Such a
// cluster keeps running after Stop.
func (c *Cluster) Existing() bool {
	return c.config.Mode == config.Existing || c.config.Mode == config.Visited
}

// Foreign reports whether the cluster is an existing one that no kcmenv process hosts.
// kcmenv never forces a deletion on such a cluster.
func (c *Cluster) Foreign() bool { return c.Existing() && c.guest == nil }
