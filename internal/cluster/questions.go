package cluster

import (
	"context"

	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Why explains the state of one object. kind may have any form that kubectl accepts.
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

// Survey explains all the objects in a scope. On a cluster that kcmenv did not start, it
// makes no dry-run requests, because the user has not named any of these objects.
func (c *Cluster) Survey(ctx context.Context, scope explain.Scope) (explain.Findings, error) {
	explainer := c.explainer()
	if c.Foreign() {
		explainer.MayProbe = never
	}
	c.record.CatchUp()
	return explainer.Survey(ctx, scope)
}

func never(kube.Object) bool { return false }
