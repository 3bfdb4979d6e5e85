package cluster

import (
	"context"
	"errors"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// acceptGuests lets other processes attach to the cluster. A failure is only a warning,
// because the cluster works without guests.
func (c *Cluster) acceptGuests(port string) {
	host := attach.Host{
		Describe: c.describe, Status: c.status, Collector: hostedCollector{c}, Nodes: c.simulated, Logger: c.logger,
		Finisher: func() *sweep.Sweeper { return c.finisher }, Reset: c.resetForShell,
	}
	if stop, err := host.Serve(c.guard, port); err != nil {
		c.logger.Warn(err, "a suite that attaches will treat this cluster as one that kcmenv did not start")
	} else {
		c.onStop(stop)
	}
}

// offer accepts guests if the kcmenv command started the cluster. A cluster that a test
// started stays private to that test.
func (c *Cluster) offer(context.Context) error {
	if c.config.Verb != "" {
		c.acceptGuests(attach.Port(c.server.Own))
	}
	return nil
}

// resetForShell resets the cluster for a shell command. It also restores the CRDs that the
// cluster started with, because a suite that attaches replaces them with its own.
func (c *Cluster) resetForShell(ctx context.Context) error {
	if c.config.Mode == config.Injected {
		return c.Reset(ctx)
	}
	// Restore the CRDs first too, because a conversion webhook that nobody serves would
	// block the reset. If this fails, the second Reinstall reports the error.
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
	d.Audit = c.log.Paths()
	for _, log := range c.guard.Logs() {
		d.Logs = append(d.Logs, log.Path())
	}
	if d.UID, err = attach.ClusterUID(ctx, c.client); err != nil {
		return d, err
	}
	d.Kubeconfig, err = kube.EncodeConfigs(map[string]*rest.Config{kube.OwnUser: c.server.Own}, kube.OwnUser)
	return d, err
}

// A hostedCollector is the garbage collector as guests see it. A guest's environment
// variables do not affect whether it runs, so the errors point to the host's flags.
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
