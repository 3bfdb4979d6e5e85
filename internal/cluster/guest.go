package cluster

import (
	"context"
	"fmt"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// findHost looks for the kcmenv process that runs an API server which this one did not start.
func (c *Cluster) findHost(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	if c.guest = attach.Find(ctx, c.server.Admin, c.client, c.logger); c.guest != nil {
		c.onStop(neverFails(c.guest.Close))
	}
	return nil
}

// joinHost makes a cluster of another kcmenv process's work like one of this process's own.
func (c *Cluster) joinHost(context.Context) (err error) {
	if c.guest == nil {
		return nil
	}
	// As kcmenv's own user, its requests stay out of the record.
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
	if c.guest.AuditLog != "" {
		if err := c.followHostsAudit(); err != nil {
			return unreadable(err)
		}
	}
	c.server.Admin = c.plane.Adopt(c.server.Audit)
	c.followRecord()
	return nil
}

func unreadable(err error) error {
	return fmt.Errorf("read the logs of the attached cluster: %w; start it again, with a TMPDIR that this process can see", err)
}

func (c *Cluster) followHostsAudit() (err error) {
	if c.server.Audit, err = audit.NewLog(c.guest.AuditLog, c.record); err != nil {
		return err
	}
	c.onStop(c.server.Audit.Close)
	// A question from the shell is about what has happened already.
	if c.config.Host == config.Visited {
		return nil
	}
	c.server.Audit.FindOwnersWith(c.findOwner)
	return c.server.Audit.SkipPast()
}

// answerForWebhooks has Stop remove them, or else the host, if this process dies first.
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
