package cluster

import (
	"context"
	"fmt"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// findHost looks for another kcmenv process that runs this API server, and attaches to it
// if there is one.
func (c *Cluster) findHost(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	if c.guest = attach.Find(ctx, c.server.Admin, c.client, c.logger); c.guest != nil {
		c.onStop(neverFails(c.guest.Close))
	}
	return nil
}

// joinHost sets up the host's credentials and logs, so that the host's cluster works like
// one that this process started.
func (c *Cluster) joinHost(context.Context) (err error) {
	if c.guest == nil {
		return nil
	}
	// Use kcmenv's own user, whose requests stay out of the deletion log.
	c.server.Own, c.server.CollectorUser, c.server.ManagerUser = c.guest.Own, c.guest.Collector, c.guest.Manager
	if c.client, err = kube.NewClient(c.server.Own); err != nil {
		return err
	}
	c.onStop(neverFails(c.client.Close))
	c.running.podsFirst = c.guest.PodsFirst
	for _, path := range c.guest.Logs {
		if err := c.guard.ReadLog(path); err != nil {
			return unreadable(err)
		}
	}
	if err := c.followHostsAudit(); err != nil {
		return unreadable(err)
	}
	c.plane.Adopt()
	c.server.Admin = c.record.Explaining(c.server.Admin)
	c.plane.SetConfig(c.server.Admin)
	return nil
}

func unreadable(err error) error {
	return fmt.Errorf("read the logs of the attached cluster: %w; start it again, with a TMPDIR that this process can see", err)
}

func (c *Cluster) followHostsAudit() error {
	if c.guest.Audit == (audit.Paths{}) {
		c.observe(plane.CallersAudit())
		return nil
	}
	log, err := audit.Open(c.guest.Audit)
	if err != nil {
		return err
	}
	c.onStop(log.Close)
	c.observe(log)
	// A shell command asks about what has already happened, so it reads the log from the start.
	if c.config.Mode == config.Visited {
		c.onStop(neverFails(c.record.Follow(deletions.FindNoOwner)))
		return nil
	}
	err = log.SkipPast()
	c.onStop(neverFails(c.record.Follow(c.client.FindOwner)))
	return err
}

// answerForWebhooks arranges for the installed webhooks to be removed: by Stop, or by the
// host if this process dies first.
func (c *Cluster) answerForWebhooks() error {
	installed := c.plane.Webhooks()
	c.onStop(func() error { return installed.Remove(context.Background(), c.client) })
	return c.guest.LeaveWebhooks(installed)
}

func (c *Cluster) takeGuestsBaseline(ctx context.Context) error {
	if c.guest == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	return c.guest.TakeBaseline(ctx)
}
