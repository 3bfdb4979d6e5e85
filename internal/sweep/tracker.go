package sweep

import (
	"context"
	"slices"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func apiServiceKind() kube.Kind {
	resource := schema.GroupVersionResource{Group: "apiregistration.k8s.io", Version: "v1", Resource: "apiservices"}
	return kube.Kind{GroupVersionResource: resource, Name: "APIService", Deletable: true}
}

// logWorks reports whether kcmenv has an audit log, and no event is missing from it.
func (c Cluster) logWorks(ctx context.Context) bool {
	return c.Audit != nil && c.Audit.Check(ctx, c.Client) == nil
}

// A tracker finds objects without listing every kind each time, by asking the audit log
// what has been written.
type tracker struct {
	*Finisher
	// namespace is "" for the whole cluster.
	namespace string
	// An object that was last written before since is ignored, unless it is in pending.
	since   time.Time
	pending []kube.Object
	// looked is when the last call of look began.
	looked time.Time
}

// look finds the pending objects, and those written after t.since. logged is the result of
// logWorks. If the audit log cannot say what was written, look finds nothing and reports false.
func (t *tracker) look(ctx context.Context, api kube.API, logged bool) (kube.Listing, bool) {
	if t.looked = time.Now(); !logged {
		return kube.Listing{}, false
	}
	written, complete := t.Audit.WrittenSince(t.since, t.namespace)
	if !complete {
		return kube.Listing{}, false
	}
	aggregated, err := t.aggregated.groups(ctx, t.Cluster)
	if err != nil {
		return kube.Listing{}, false
	}
	pending := map[schema.GroupResource][]types.NamespacedName{}
	for _, o := range t.pending {
		// Leave the version out of the key, because the kind's preferred version may have changed.
		pending[o.Kind.GroupResource()] = append(pending[o.Kind.GroupResource()], types.NamespacedName{Namespace: o.Namespace, Name: o.Name})
	}
	kinds, err := t.withUndiscovered(ctx, api.Kinds, sets.KeySet(written).Union(sets.KeySet(pending)))
	if err != nil {
		return kube.Listing{}, false
	}
	var search kube.Search
	for _, kind := range kinds {
		// An aggregated API server can create objects without any request in the audit log.
		if resource := kind.GroupResource(); written[resource].Others || aggregated.Has(kind.Group) {
			search.AddKinds(kind)
		} else if names := slices.Concat(written[resource].Names, pending[resource]); len(names) > 0 {
			search.AddNames(kind, names...)
		}
	}
	return t.Client.Find(ctx, search, t.namespace), true
}

// withUndiscovered adds the kinds of new CRDs, which can have objects before discovery lists them.
func (t *tracker) withUndiscovered(ctx context.Context, discovered []kube.Kind, wanted sets.Set[schema.GroupResource]) ([]kube.Kind, error) {
	for _, kind := range discovered {
		wanted.Delete(kind.GroupResource())
	}
	kinds := slices.Clone(discovered)
	for resource := range wanted {
		kind, served, err := t.Client.CustomKind(ctx, resource)
		if err != nil {
			return nil, err
		} else if served {
			kinds = append(kinds, kind)
		}
	}
	return kinds, nil
}

// advance narrows the next look to pending and to what has been written since the last look
// began. Call it only if the last look missed nothing.
func (t *tracker) advance(pending []kube.Object) { t.since, t.pending = t.looked, pending }

// aggregatedGroups caches the API groups that aggregated API servers serve. A write to an
// APIService invalidates the cache.
type aggregatedGroups struct {
	mu     sync.Mutex
	known  sets.Set[string]
	listed time.Time
}

func (a *aggregatedGroups) groups(ctx context.Context, c Cluster) (sets.Set[string], error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.known != nil && !c.Audit.ClusterWideWrittenSince(apiServiceKind().GroupResource(), a.listed) {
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
