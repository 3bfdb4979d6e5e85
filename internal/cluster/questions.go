package cluster

import (
	"context"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Why explains one object. kind is as kubectl takes it.
func (c *Cluster) Why(ctx context.Context, kind, namespace, name string) (string, error) {
	o, err := c.client.Lookup(ctx, kind, namespace, name)
	if err != nil {
		return "", err
	}
	explainer := c.explainer()
	if c.Foreign() {
		explainer.MayProbe = func(other kube.Object) bool { return other.UID == o.UID }
	}
	return explainer.Why(ctx, o), nil
}

// Survey is explain's. Nobody has named these objects, so on a foreign cluster it makes no dry runs.
// Nor does it under Inject, where it comes after the suite has stopped serving its webhooks.
func (c *Cluster) Survey(ctx context.Context, namespace string, withUnready bool, limit int) (stuck, unready []string, _ error) {
	explainer := c.explainer()
	if c.Foreign() || c.config.Host == config.Injected {
		explainer.MayProbe = func(kube.Object) bool { return false }
	}
	if c.server.Audit != nil {
		c.server.Audit.CatchUp()
	}
	return explainer.Survey(ctx, namespace, withUnready, limit)
}
