package sweep

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A Baseline is the set of objects that Reset keeps, usually those that existed at some moment.
type Baseline struct {
	uids       sets.Set[types.UID]
	namespaces sets.Set[string]
	// unlisted holds the kinds that could not be listed. An object of such a kind is in the
	// baseline if it was created no later than taken.
	unlisted sets.Set[kube.Kind]
	taken    time.Time
	// matched is when the cluster last held nothing but the baseline. Reset needs to look
	// only at what has been written since.
	matched *atomic.Pointer[time.Time]
	// launched is set if the Baseline came from LaunchersBaseline.
	launched bool
}

// LaunchersBaseline returns the baseline for a cluster that another launcher, such as plain
// envtest, sets up. There is no way to tell when the launcher has finished installing things. So
// this baseline keeps what the API server created, and every CRD and webhook configuration.
func LaunchersBaseline() Baseline {
	return Baseline{namespaces: sets.New(systemNamespaces()...), launched: true, matched: startingAt(time.Time{})}
}

func startingAt(first time.Time) *atomic.Pointer[time.Time] {
	var latest atomic.Pointer[time.Time]
	latest.Store(&first)
	return &latest
}

// TakeBaseline returns a Baseline of every object that exists now.
func TakeBaseline(ctx context.Context, client *kube.Client) (Baseline, error) {
	began := time.Now()
	api, err := client.Discover(ctx)
	if err != nil {
		return Baseline{}, err
	}
	listing := client.List(ctx, api.Kinds, "")
	b := Baseline{uids: sets.New[types.UID](), namespaces: sets.New[string](), unlisted: sets.New[kube.Kind](), taken: time.Now(), matched: startingAt(began)}
	// The API server creates these in the background, so some may not exist yet.
	b.namespaces.Insert(systemNamespaces()...)
	for _, o := range listing.Objects {
		b.uids.Insert(o.UID)
		if o.Kind.Is("namespaces") {
			b.namespaces.Insert(o.Name)
		}
	}
	for _, failed := range listing.Failed {
		b.unlisted.Insert(failed.Kind)
	}
	return b, nil
}

// keeps reports whether an object is in the baseline, or maintained by the control plane.
func (b Baseline) keeps(o kube.Object, c Cluster) bool {
	switch {
	case o.Namespace != "" && !b.namespaces.Has(o.Namespace):
		return false
	case b.uids.Has(o.UID), c.Nodes != nil && c.Nodes.Provides(o):
		return true
	case b.unlisted.Has(o.Kind) && !o.CreationTimestamp.After(b.taken):
		return true
	case o.Kind.Is("namespaces"):
		return slices.Contains(systemNamespaces(), o.Name)
	case o.Kind.Is("serviceaccounts") && o.Name == kube.DefaultAccount:
		return c.Status(controllers.ServiceAccount).Runs()
	case o.Kind.Is("configmaps") && o.Name == kube.RootCAName:
		return c.Status(controllers.RootCAPublisher).Runs()
	case o.Kind.Is("endpointslices.discovery.k8s.io") && o.Namespace == metav1.NamespaceDefault && o.Labels["kubernetes.io/service-name"] == "kubernetes":
		return true
	case o.Kind.Name == "Event":
		return false
	case b.launched:
		return o.Kind.Is(kube.CRDResource) || strings.HasSuffix(o.Kind.Name, "WebhookConfiguration") || slices.ContainsFunc(o.ManagedFields, byAPIServer)
	}
	// If only the API server has written an object, such as its lease, the API server maintains it.
	writers := slices.DeleteFunc(slices.Clone(o.ManagedFields), func(entry metav1.ManagedFieldsEntry) bool { return entry.Subresource != "" })
	return len(writers) > 0 && !slices.ContainsFunc(writers, func(entry metav1.ManagedFieldsEntry) bool { return !byAPIServer(entry) })
}

func byAPIServer(entry metav1.ManagedFieldsEntry) bool {
	return entry.Subresource == "" && (entry.Manager == "kube-apiserver" || strings.HasPrefix(entry.Manager, "api-priority-and-fairness"))
}

func systemNamespaces() []string {
	return []string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic, corev1.NamespaceNodeLease}
}
