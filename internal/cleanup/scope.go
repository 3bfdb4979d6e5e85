package cleanup

import (
	"context"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func apiServiceKind() kube.Kind {
	resource := schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}
	return kube.Kind{GroupVersionResource: resource, Name: "APIService", Deletable: true}
}

// logWorks reports whether the audit log is ours, and has had every event so far.
func (c Cluster) logWorks(ctx context.Context) bool {
	return c.Audit != nil && c.Audit.Check(ctx, c.Client) == nil
}

// narrow returns those of the kinds that are worth listing. That is all of them, unless the audit log
// is complete. Then it is those that the log has seen written, and those of aggregated API
// servers, which can make objects without a request to this one.
func (f *Finisher) narrow(ctx context.Context, kinds []kube.Kind, written sets.Set[schema.GroupResource], complete bool) []kube.Kind {
	if !complete {
		return kinds
	}
	aggregated, err := f.aggregated.groups(ctx, f.Cluster)
	if err != nil {
		return kinds
	}
	return slices.DeleteFunc(kinds, func(kind kube.Kind) bool { return !written.Has(kind.GroupResource()) && !aggregated.Has(kind.Group) })
}

// aggregatedGroups remembers the API groups that other servers serve, until an APIService is written.
type aggregatedGroups struct {
	mu     sync.Mutex
	known  sets.Set[string]
	listed time.Time
}

func (a *aggregatedGroups) groups(ctx context.Context, c Cluster) (sets.Set[string], error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if written, _ := c.Audit.WrittenSince(a.listed); a.known != nil && !written.Has(apiServiceKind().GroupResource()) {
		return a.known, nil
	}
	began := time.Now()
	list, err := c.Client.Dynamic.Resource(apiServiceKind().GroupVersionResource).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	a.known, a.listed = sets.New[string](), began
	for _, item := range list.Items {
		if service, _, _ := unstructured.NestedString(item.Object, "spec", "service", "name"); service != "" {
			group, _, _ := unstructured.NestedString(item.Object, "spec", "group")
			a.known.Insert(group)
		}
	}
	return a.known, nil
}
