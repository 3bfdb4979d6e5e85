// Package cluster puts a plane together with what runs beside it. Every kind of
// host starts along the same path, and stops by unwinding the same stack.
package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/cleanup"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/establish"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

const (
	// auditPoll is how soon an action of the controllers is logged.
	auditPoll = 25 * time.Millisecond
	// searchPatience is short, because the record waits for the answer.
	searchPatience = 2 * time.Second
)

// A Cluster is a started Environment, a ControllerManager that runs alone, or what the command works on.
type Cluster struct {
	config config.Config
	// plane is nil under Inject.
	plane  *plane.Plane
	logger *logging.Logger
	record *audit.Record
	// namespaces are those that kcmtest has made.
	namespaces report.Namespaces
	// cleanups are run by Stop, the last first.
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
	// establisher is nil if the API server establishes its own CRDs.
	establisher *establish.Establisher
	// guest is nil unless another kcmenv process runs the cluster.
	guest *attach.Guest
	// These two are nil without nodes.
	simulator *nodes.Simulator
	scheduler *nodes.Scheduler
	finisher  *cleanup.Finisher
	baseline  cleanup.Baseline

	mu sync.Mutex
	// running is what may change later, when a test stops and starts the controllers.
	running running
	// explained holds what the caller's waits have timed out on, on an existing cluster.
	explained []explain.Explained
}

func newCluster(cfg config.Config, p *plane.Plane) *Cluster {
	c := &Cluster{config: cfg, plane: p, logger: cmp.Or(cfg.Logger, logging.New()), started: make(chan struct{})}
	c.record = audit.NewRecord(c.logger)
	c.record.Listener = cfg.Listener
	return c
}

// Start starts the parts of a cluster that cfg.Host calls for. If it fails, nothing is left running.
func Start(ctx context.Context, cfg config.Config, p *plane.Plane) (*Cluster, error) {
	c := newCluster(cfg, p)
	steps := map[config.Host][]step{
		config.Own:      {c.readManifests, c.findBinaries, c.makeGuard, c.startPlane, c.connect, c.startEstablisher, c.startNodes, c.install, c.startOwnControllers, c.awaitScheduler, c.startFinisher, c.offer},
		config.Existing: {c.readManifests, c.makeGuard, c.attach, c.connect, c.findHost, c.joinHost, c.meetExisting, c.install, c.takeGuestsBaseline},
		config.Alone:    {c.makeGuard, c.attach, c.connect, c.findHost, c.startAlone},
		config.Visited:  {c.makeGuard, c.attach, c.connect, c.learnVersion, c.findHost, c.joinHost},
	}
	if err := take(ctx, steps[cfg.Host]...); err != nil {
		return nil, errors.Join(err, c.Stop())
	}
	c.reporter = &report.Reporter{Cluster: c.explainer(), Record: c.record, Guard: c.guard, Logger: c.logger, Namespaces: &c.namespaces}
	if c.guest != nil {
		c.reporter.Others = c.guest.OtherNamespaces
	}
	close(c.started)
	return c, nil
}

type step func(context.Context) error

// take takes the steps in turn, until one fails or ctx ends.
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

// Stop undoes as much as Start had done. Every step runs, whatever fails.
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
		Guard: c.guard, Record: c.record, Logger: c.logger,
	}
}

func (c *Cluster) startPlane(ctx context.Context) (err error) {
	c.server, err = c.plane.Start(ctx, c.planeOptions())
	c.onStop(c.plane.Stop)
	if c.server.Audit != nil {
		c.onStop(c.server.Audit.Close)
	}
	c.followRecord()
	return err
}

// followRecord logs the controllers' actions as they happen.
func (c *Cluster) followRecord() {
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for last := false; !last; {
			last = !kube.Sleep(ctx, auditPoll)
			c.syncRecord()
			c.record.Summarize(last)
		}
	}()
	c.onStop(neverFails(func() {
		stop()
		<-done
	}))
}

func (c *Cluster) syncRecord() {
	if c.server.Audit != nil {
		_ = c.server.Audit.Sync() // Denials reports a log that cannot be read.
	}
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
	if c.server.Audit != nil {
		c.server.Audit.FindOwnersWith(c.findOwner)
	} else if c.config.Host == config.Alone || c.config.Host == config.Visited {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	if err = c.client.AwaitDefaultNamespace(ctx); err != nil && c.Existing() {
		return fmt.Errorf("reach the existing cluster at %s: %w; start it, or unset UseExistingCluster and USE_EXISTING_CLUSTER", c.server.Admin.Host, err)
	}
	return err
}

func (c *Cluster) findOwner(owner metav1.OwnerReference) (kube.Object, error) {
	ctx, cancel := context.WithTimeout(context.Background(), searchPatience)
	defer cancel()
	return c.client.FindOwner(ctx, owner)
}

func (c *Cluster) startEstablisher(context.Context) error {
	if c.server.LeavesEstablishing {
		c.establisher = establish.Start(c.client)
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

// startOwnControllers takes the baseline meanwhile, because they mostly wait while they start.
func (c *Cluster) startOwnControllers(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	if len(c.config.Manager.Args.AsStrings(nil)) > 0 {
		// The caller's flags may have them make accounts or a lease, which belong in the baseline.
		group.SetLimit(1)
	}
	group.Go(func() error { return c.startChosenControllers(ctx) })
	group.Go(func() (err error) {
		c.baseline, err = cleanup.TakeBaseline(ctx, c.client)
		return err
	})
	return group.Wait()
}

func (c *Cluster) startFinisher(context.Context) error {
	cluster := cleanup.Cluster{Client: c.client, Status: c.status, PodsFirst: c.podsFirst, Audit: c.server.Audit, Record: c.record}
	if c.simulator != nil {
		cluster.Nodes = c.simulator
	}
	c.finisher = cleanup.NewFinisher(cluster)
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
		Audit: c.server.Audit, Existing: c.Foreign(), Fast: c.config.FastNamespaceDeletion, Nodes: c.config.HasNodes(),
	}
	if c.guest != nil {
		explainer.Fast, explainer.Nodes = c.guest.FastNamespaceDeletion, c.guest.Nodes > 0
	}
	// A stand-in explains only at the end, when the suite has stopped serving the webhooks that a dry run would blame.
	if c.config.Host == config.Injected {
		explainer.MayProbe = never
	}
	return explainer
}

// Existing reports whether something else started the cluster and its controllers, so that it outlives Stop.
func (c *Cluster) Existing() bool {
	return c.config.Host == config.Existing || c.config.Host == config.Visited
}

// Foreign reports whether an existing cluster is not the command's either. Nothing is ever forced there.
func (c *Cluster) Foreign() bool { return c.Existing() && c.guest == nil }
