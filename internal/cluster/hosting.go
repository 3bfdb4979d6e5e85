package cluster

import (
	"context"
	"errors"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/cleanup"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// acceptGuests only warns if it fails, because the cluster works without them.
func (c *Cluster) acceptGuests(port string) {
	host := attach.Host{
		Describe: c.describe, Status: c.status, Collector: hostedCollector{c}, Nodes: c.simulated, Logger: c.logger,
		Finisher: func() *cleanup.Finisher { return c.finisher }, Reset: c.resetForShell,
	}
	if stop, err := host.Serve(c.guard, port); err != nil {
		c.logger.Warn(err, "a suite that attaches will treat this cluster as one that kcmenv did not start")
	} else {
		c.onStop(stop)
	}
}

// offer lets other processes attach to a cluster of the command's. One that a test has started stays that test's own.
func (c *Cluster) offer(context.Context) error {
	if c.config.Verb != "" {
		c.acceptGuests(attach.Port(c.server.Own))
	}
	return nil
}

// resetForShell also restores the CRDs that the cluster started with, which a suite that attaches replaces with its own.
func (c *Cluster) resetForShell(ctx context.Context) error {
	if c.config.Host == config.Injected {
		return c.Reset(ctx)
	}
	// A conversion webhook that nobody serves would hold the reset up. A failure shows in the second attempt.
	_ = c.plane.Reinstall(ctx)
	if err := c.Reset(ctx); err != nil {
		return err
	}
	return c.plane.Reinstall(ctx)
}

func (c *Cluster) describe(ctx context.Context) (d attach.Description, err error) {
	select {
	case <-c.started:
	default:
		return attach.Description{Starting: true}, nil
	}
	d = attach.Description{
		Verb: c.config.Verb, Collector: c.server.CollectorUser, Manager: c.server.ManagerUser,
		Controllers: c.chosen.selection.Names(), Available: c.chosen.available, PodsFirst: c.podsFirst(),
		Nodes: c.config.Nodes, FastNamespaceDeletion: c.config.FastNamespaceDeletion, FinishPodDeletion: c.config.FinishPodDeletion,
	}
	if c.server.Audit != nil {
		d.AuditLog = c.server.Audit.Path()
	}
	for _, log := range c.guard.Logs() {
		d.Logs = append(d.Logs, log.Path())
	}
	if d.UID, err = attach.ClusterUID(ctx, c.client); err != nil {
		return d, err
	}
	d.Kubeconfig, err = kube.EncodeConfigs(map[string]*rest.Config{kube.OwnUser: c.server.Own}, kube.OwnUser)
	return d, err
}

// A hostedCollector is the collector as guests see it, whose own variables have no say in whether it runs.
type hostedCollector struct{ *Cluster }

func (h hostedCollector) with(do func(attach.Collector) error) error {
	if !h.chosen.selection.Has(controllers.GarbageCollector) {
		return errors.New("the attached cluster has no garbage collector; " + startItWith(h.config.Verb, "--controllers +gc"))
	} else if manager := h.Manager(); manager != nil {
		return do(manager)
	}
	return errors.New("the attached cluster is stopping")
}

func (h hostedCollector) PauseCollector() error { return h.with(attach.Collector.PauseCollector) }

func (h hostedCollector) ResumeCollector(ctx context.Context) error {
	return h.with(func(collector attach.Collector) error { return collector.ResumeCollector(ctx) })
}
