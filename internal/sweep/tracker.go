package sweep

import (
	"context"
	"slices"
	"sync/atomic"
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

// relistPause is how long a tracker with no audit log goes without listing every kind, which is
// slow, as long as it has pending objects to look at.
const relistPause = time.Second

// A tracker finds the objects that may need work. It asks the audit log what has been written,
// and lists every kind only if that cannot tell.
type tracker struct {
	*Sweeper
	// namespace is "" for the whole cluster.
	namespace string
	// An object that was last written before since is ignored, unless it is pending or watched.
	// The pending ones are those that had work left at the last look.
	since            time.Time
	pending, watched []kube.Object
	// suspicious makes the next look list every kind.
	suspicious bool
	listedAll  time.Time
}

// A view is what one look has found.
type view struct {
	kube.Listing
	search kube.Search
	// complete is set if it has every object that may need work, unless some kind has Failed.
	complete bool
	began    time.Time
}

// shows reports whether the view would have an object if that existed.
func (v view) shows(o kube.Object) bool {
	failed := func(failure kube.ListError) bool { return failure.Kind.GroupResource() == o.Kind.GroupResource() }
	return v.search.Covers(o) && !slices.ContainsFunc(v.Failed, failed)
}

// look finds the objects. logged says whether the audit log has just been seen to work.
func (t *tracker) look(ctx context.Context, api kube.API, logged bool) view {
	v := view{began: time.Now()}
	if logged && !t.suspicious {
		v.search, v.complete = t.written(ctx, api)
	}
	everything := !v.complete && (t.suspicious || len(t.pending) == 0 || time.Since(t.listedAll) > relistPause)
	if everything {
		v.search.AddKinds(api.Kinds...)
		v.complete = true
	} else if !v.complete {
		v.search.AddObjects(slices.Concat(t.pending, t.watched)...)
	}
	v.Listing = t.Client.Find(ctx, v.search, t.namespace)
	if everything {
		t.listedAll = time.Now()
	}
	return v
}

// advance narrows the next look to the pending objects, and to what has been written since v.
func (t *tracker) advance(v view, pending []kube.Object) {
	if len(v.Failed) > 0 {
		return
	}
	t.pending = pending
	if v.complete {
		t.since, t.suspicious = v.began, false
	}
}

// written returns the search for the objects, and whether the audit log could tell what it is.
func (t *tracker) written(ctx context.Context, api kube.API) (search kube.Search, complete bool) {
	written, complete := t.Writes.Since(t.since, t.namespace)
	if !complete {
		return kube.Search{}, false
	}
	aggregated, err := t.aggregated.groups(ctx, t.Cluster)
	if err != nil {
		return kube.Search{}, false
	}
	for _, o := range slices.Concat(t.pending, t.watched) {
		// Leave the version out of the key, because the kind's preferred version may have changed.
		of := written[o.Kind.GroupResource()]
		of.Names = append(of.Names, types.NamespacedName{Namespace: o.Namespace, Name: o.Name})
		written[o.Kind.GroupResource()] = of
	}
	kinds, err := t.withUndiscovered(ctx, api.Kinds, sets.KeySet(written))
	if err != nil {
		return kube.Search{}, false
	}
	for _, kind := range kinds {
		// An aggregated API server can create objects without any request in the audit log.
		if of := written[kind.GroupResource()]; of.Others || aggregated.Has(kind.Group) {
			search.AddKinds(kind)
		} else if len(of.Names) > 0 {
			search.AddNames(kind, of.Names...)
		}
	}
	return search, true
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

// aggregatedGroups caches the API groups that aggregated API servers serve. A write to an
// APIService invalidates the cache.
type aggregatedGroups struct{ last atomic.Pointer[listedGroups] }

type listedGroups struct {
	groups sets.Set[string]
	began  time.Time
}

func (a *aggregatedGroups) groups(ctx context.Context, c Cluster) (sets.Set[string], error) {
	if last := a.last.Load(); last != nil && !c.Writes.ClusterScopedSince(apiServiceKind().GroupResource(), last.began) {
		return last.groups, nil
	}
	listed := &listedGroups{groups: sets.New[string](), began: time.Now()}
	list, err := c.Client.Dynamic.Resource(apiServiceKind().GroupVersionResource).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	for _, item := range list.Items {
		if service, _, _ := unstructured.NestedString(item.Object, "spec", "service", "name"); service != "" {
			group, _, _ := unstructured.NestedString(item.Object, "spec", "group")
			listed.groups.Insert(group)
		}
	}
	a.last.Store(listed)
	return listed.groups, nil
}
