package explain

import (
	"context"
	"fmt"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Terminating explains every object in the cluster that is being deleted.
func (c Cluster) Terminating(ctx context.Context) (string, error) {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return "", err
	}
	return c.describe(ctx, c.Client.List(ctx, api.Kinds, "")), nil
}

// TerminatingAmong is Terminating for some objects alone, and the contents of any namespaces among them.
func (c Cluster) TerminatingAmong(ctx context.Context, objects []kube.Object) (string, error) {
	discover := sync.OnceValues(func() (kube.API, error) { return c.Client.Discover(ctx) })
	var found kube.Listing
	for _, wanted := range objects {
		o, exists, err := c.Client.Get(ctx, wanted.Kind, wanted.Namespace, wanted.Name, wanted.UID)
		if err != nil {
			return "", err
		} else if exists {
			found.Objects = append(found.Objects, o)
		}
		if exists && o.Kind.Is("namespaces") {
			api, err := discover()
			if err != nil {
				return "", err
			}
			contents := c.Client.List(ctx, api.Kinds, o.Name)
			found.Objects, found.Failed = append(found.Objects, contents.Objects...), append(found.Failed, contents.Failed...)
		}
	}
	return c.describe(ctx, found), nil
}

func (c Cluster) describe(ctx context.Context, listing kube.Listing) string {
	var report strings.Builder
	described := sets.New[types.UID]()
	for _, o := range listing.Objects {
		if !o.Terminating() || described.Has(o.UID) {
			continue
		}
		fmt.Fprintf(&report, "%s, finalizers %q\n", o, o.Finalizers)
		if described.Insert(o.UID).Len() <= maxExplained {
			fmt.Fprintln(&report, c.Explain(ctx, o))
		}
	}
	for _, failed := range listing.Failed {
		fmt.Fprintln(&report, failed.Error())
	}
	return report.String()
}
