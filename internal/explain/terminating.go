package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Terminating explains every object that is being deleted in the namespaces, where "" means the
// whole cluster. It also repeats the earlier explanations whose objects still exist.
func (c Cluster) Terminating(ctx context.Context, namespaces []string, earlier []Explained) (string, error) {
	var report strings.Builder
	described := sets.New[types.UID]()
	describe := func(o kube.Object, why func() string) {
		if !described.Has(o.UID) {
			fmt.Fprintf(&report, "%s, finalizers %q\n", o, o.Finalizers)
			if described.Insert(o.UID).Len() <= maxExplained {
				fmt.Fprintln(&report, why())
			}
		}
	}
	for _, namespace := range namespaces {
		api, err := c.Client.Discover(ctx)
		if err != nil {
			return "", err
		}
		listing := c.Client.List(ctx, api.Kinds, namespace)
		for _, o := range kube.Filter(listing.Objects, kube.Object.Terminating) {
			describe(o, func() string { return c.Explain(ctx, o) })
		}
		for _, failed := range listing.Failed {
			fmt.Fprintln(&report, failed.Error())
		}
	}
	for _, known := range slices.Backward(earlier) {
		if o, exists, err := c.Client.Get(ctx, known.Kind, known.Namespace, known.Name, known.UID); err != nil {
			return "", err
		} else if exists {
			describe(o, func() string { return known.Why })
		}
	}
	return report.String(), nil
}
