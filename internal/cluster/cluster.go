// Package cluster starts and stops everything behind one Environment. Data flows
// one way: settings, binaries, flags, processes, readiness.
package cluster

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/cleanup"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// auditPoll is how soon an action of the controllers is logged.
const auditPoll = 25 * time.Millisecond

func logger() *logging.Logger { return logging.New() }

// A Cluster is a started Environment.
type Cluster struct {
	settings Settings
	env      *envtest.Environment

	guard    *process.Guard
	plane    *plane
	client   *kube.Client
	record   *audit.Record
	audit    *audit.Log
	deletion explain.Cluster
	finisher *cleanup.Finisher
	baseline cleanup.Baseline

	stopFollowing func()
	// installing is set once the cluster may hold CRDs of ours.
	installing bool
}

// started lets kcmtest reach a Cluster without any public API for it. It also
// keeps the lifeline reachable when the caller keeps nothing but the config.
var started sync.Map

// Of returns the running Cluster behind env, or nil.
func Of(env *envtest.Environment) *Cluster {
	found, _ := started.Load(env)
	c, _ := found.(*Cluster)
	return c
}

// Start starts a cluster, and fills in the fields of settings.Envtest as envtest
// does. If it fails, nothing is left running.
func Start(ctx context.Context, settings Settings) (*Cluster, error) {
	if err := settings.readEnvironment(); err != nil {
		return nil, err
	}
	c := &Cluster{settings: settings, env: settings.Envtest, record: audit.NewRecord(logger())}
	start := c.startOwn
	if settings.existing {
		start = c.attach
	}
	if err := start(ctx); err != nil {
		if ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
			err = fmt.Errorf("%w: %w", ctx.Err(), err)
		}
		return nil, errors.Join(err, c.Stop())
	}
	started.Store(c.env, c)
	return c, nil
}

func newGuard() (*process.Guard, error) {
	guard, err := process.NewGuard("", "kcmenv-")
	if err != nil {
		return nil, fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	return guard, nil
}

func (c *Cluster) attach(ctx context.Context) (err error) {
	if c.env.Config == nil {
		if c.env.Config, err = config.GetConfigWithContext(c.settings.KubeContext); err != nil {
			return fmt.Errorf("find the existing cluster: %w; set KUBECONFIG or the Config field", err)
		}
	}
	// envtest's own would lack whatever the config keeps in files or gets from a plugin.
	if len(c.env.KubeConfig) == 0 {
		if c.env.KubeConfig, err = kube.EncodeConfigs(map[string]*rest.Config{"envtest": c.env.Config}, "envtest"); err != nil {
			return err
		}
	}
	if c.client, err = kube.NewClient(c.env.Config); err != nil {
		return err
	}
	reach, cancel := context.WithTimeout(ctx, c.settings.startTimeout)
	defer cancel()
	info, err := c.client.Version(reach)
	if err != nil {
		return fmt.Errorf("reach the existing cluster at %s: %w; start it, or unset UseExistingCluster and USE_EXISTING_CLUSTER", c.env.Config.Host, err)
	}
	if c.settings.FastNamespaceDeletion || c.settings.FinishPodDeletion {
		logger().Info("FastNamespaceDeletion and FinishPodDeletion do not apply to an existing cluster")
	}
	c.deletion = explain.Cluster{
		Client: c.client, Existing: true,
		PodsFirst: func() bool { return flags.PodsFirst(info.GitVersion, flags.ServerFacts{}) },
		Status:    func(string) controllers.Status { return controllers.Status{} },
	}
	if c.guard, err = newGuard(); err != nil {
		return err
	}
	return c.install(ctx)
}

func (c *Cluster) startOwn(ctx context.Context) error {
	found, selection, err := c.settings.resolve(ctx)
	if err != nil {
		return err
	}
	if c.guard, err = newGuard(); err != nil {
		return err
	}
	c.plane = &plane{env: c.env, guard: c.guard, signsCertificates: selection.Has(controllers.CSRSigning)}
	if c.audit, err = c.plane.enableAudit(c.record); err != nil {
		return err
	}
	c.follow()
	if err := c.plane.start(ctx, found.Paths); err != nil {
		return err
	}
	if c.env.Config, err = c.plane.user("admin", kube.AdminGroup); err != nil {
		return err
	}
	own, err := c.plane.user(kube.OwnUser, kube.AdminGroup)
	if err != nil {
		return err
	}
	if c.client, err = kube.NewClient(own); err != nil {
		return err
	}
	if err := c.install(ctx); err != nil {
		return err
	}

	// The controllers mostly wait while they start, which leaves time for the baseline.
	group, groupCtx := errgroup.WithContext(ctx)
	if len(c.settings.Manager.Args.AsStrings(nil)) > 0 {
		// The caller's flags may have them make accounts or a lease, which belong in it.
		group.SetLimit(1)
	}
	group.Go(func() error {
		return c.startControllers(groupCtx, found.Paths[binaries.ControllerManager], selection)
	})
	group.Go(func() (err error) {
		c.baseline, err = cleanup.TakeBaseline(groupCtx, c.client)
		return err
	})
	if err := group.Wait(); err != nil {
		return err
	}
	c.deletion = explain.Cluster{
		Client: c.client, Fast: c.settings.FastNamespaceDeletion,
		PodsFirst: func() bool { return flags.PodsFirst(found.Manager.String(), c.plane.facts()) },
		Status:    c.settings.Controllers.status,
		Collector: kube.Identity{UserName: kube.CollectorUser, Groups: c.plane.collectorGroups()},
		Manager:   kube.Identity{UserName: kube.ManagerUser, Groups: []string{kube.AdminGroup}},
	}
	c.finisher = cleanup.NewFinisher(cleanup.Cluster{Client: c.client, Status: c.deletion.Status, PodsFirst: c.deletion.PodsFirst, Audit: c.audit, Record: c.record})
	if c.settings.FastNamespaceDeletion {
		c.finisher.WatchNamespaces()
	}
	if c.settings.FinishPodDeletion {
		c.finisher.WatchPods()
	}
	return ctx.Err()
}

func (c *Cluster) startControllers(ctx context.Context, binary string, selection controllers.Selection) error {
	options := kcm.Options{Binary: binary, Controllers: selection, Server: c.plane.facts(), Client: c.client, Guard: c.guard}
	if !selection.Empty() {
		var err error
		if options.Collector, err = c.plane.user(kube.CollectorUser, c.plane.collectorGroups()...); err != nil {
			return err
		}
		if options.Others, err = c.plane.user(kube.ManagerUser, kube.AdminGroup); err != nil {
			return err
		}
	}
	return c.settings.Controllers.start(ctx, c.settings, options, nil)
}

// follow feeds the record until stopFollowing is called.
func (c *Cluster) follow() {
	stop, done := make(chan struct{}), make(chan struct{})
	c.stopFollowing = func() {
		close(stop)
		<-done
	}
	go func() {
		defer close(done)
		ticker := time.NewTicker(auditPoll)
		defer ticker.Stop()
		for last := false; !last; {
			select {
			case <-stop:
				last = true
			case <-ticker.C:
			}
			c.syncRecord()
			c.record.Summarize(last)
		}
	}()
}

func (c *Cluster) syncRecord() {
	if c.audit != nil {
		_ = c.audit.Sync() // Denials reports a log that cannot be read.
	}
}

// Stop undoes as much as Start had done. Every step runs, whatever fails.
func (c *Cluster) Stop() error {
	started.Delete(c.env)
	if c.finisher != nil {
		c.finisher.Stop()
	}
	errs := []error{c.exportArtifacts()}
	if c.plane != nil {
		errs = append(errs, c.settings.Controllers.Stop())
	}
	if c.installing && c.env.CRDInstallOptions.CleanUpAfterUse {
		errs = append(errs, envtest.UninstallCRDs(c.env.Config, c.env.CRDInstallOptions))
	}
	if c.client != nil {
		c.client.Close()
	}
	if c.plane != nil {
		errs = append(errs, c.plane.stop())
	}
	if c.stopFollowing != nil {
		c.stopFollowing()
	}
	if c.audit != nil {
		errs = append(errs, c.audit.Close())
	}
	if c.guard != nil {
		errs = append(errs, c.guard.Close())
	}
	return errors.Join(errs...)
}
