package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Why says what an object waits for. It works out from the object whether to explain a pending
// deletion or a lack of readiness.
func (c Cluster) Why(ctx context.Context, o kube.Object) string {
	c = c.AskedAbout(o.UID)
	if o.Terminating() {
		asked := o.DeletionTimestamp.Time
		if o.DeletionGracePeriodSeconds != nil {
			asked = asked.Add(-time.Duration(*o.DeletionGracePeriodSeconds) * time.Second)
		}
		return fmt.Sprintf("%s is still terminating after %s:\n%s", headline(o), max(time.Since(asked), 0).Round(time.Second), c.Explain(ctx, o))
	} else if c.doomed(ctx, o) {
		return fmt.Sprintf("%s still exists:\n%s", headline(o), c.Explain(ctx, o))
	}
	d := newDiagnosis(c)
	s, v, err := d.assess(ctx, o)
	switch {
	case err == nil && v.lack == "":
		return headline(o) + " is ready, and is not being deleted"
	case err == nil && v.slight && !isBuiltIn(o.Kind) && len(kube.Conditions(s.content)) == 0:
		// Its kind may have no readiness at all. What it owns may still be of interest.
		lines := append([]string{headline(o) + " is not being deleted, and has no Ready or Available condition"}, d.linesWithClaims(ctx, d.below(ctx, s))...)
		return strings.Join(lines, "\n  ")
	default:
		return strings.Join(append([]string{headline(o) + " is not ready:"}, d.chain(ctx, o)...), "\n  ")
	}
}

// doomed reports whether an object is due to be deleted along with its namespace or an owner.
func (c Cluster) doomed(ctx context.Context, o kube.Object) bool {
	if o.Namespace != "" {
		if namespace, exists, _ := c.Client.Get(ctx, kube.NamespaceKind(), "", o.Namespace, ""); exists && namespace.Terminating() {
			return true
		}
	}
	api, err := c.Client.Discover(ctx)
	return err == nil && slices.ContainsFunc(o.OwnerReferences, func(reference metav1.OwnerReference) bool {
		kind, served := api.OwnerKind(reference)
		if !served || kind.Namespaced && o.Namespace == "" {
			return true
		}
		owner, exists, err := c.Client.Get(ctx, kind, o.Namespace, reference.Name, reference.UID)
		return err == nil && (!exists || owner.Terminating())
	})
}
