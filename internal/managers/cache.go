package managers

import (
	"context"
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
)

// newCache returns a function that makes a cache whose informers are watched. callers may be nil.
func (m *watchedManager) newCache(lifetime context.Context, callers cache.NewCacheFunc) cache.NewCacheFunc {
	return func(config *rest.Config, options cache.Options) (cache.Cache, error) {
		newInformer := options.NewInformer
		if newInformer == nil {
			newInformer = toolscache.NewSharedIndexInformer
		}
		options.NewInformer = func(source toolscache.ListerWatcher, object runtime.Object, resync time.Duration, indexers toolscache.Indexers) toolscache.SharedIndexInformer {
			build := func(source toolscache.ListerWatcher) toolscache.SharedIndexInformer {
				return newInformer(source, object, resync, indexers)
			}
			return m.watched.NewInformer(kindOf(object, options), source, build, m.identify)
		}
		// The caller may rely on the type of its own cache.
		if callers != nil {
			return callers(config, options)
		}
		inner, err := cache.New(config, options)
		return &testCache{Cache: inner, lifetime: lifetime, watched: m.watched}, err
	}
}

// kindOf returns an informer's kind. The cache has just looked that up itself, so it cannot fail.
func kindOf(object runtime.Object, options cache.Options) kube.Kind {
	gvk, _ := apiutil.GVKForObject(object, options.Scheme)
	kind := kube.Kind{Name: gvk.Kind}
	if mapping, err := options.Mapper.RESTMapping(gvk.GroupKind(), gvk.Version); err == nil {
		kind.GroupVersionResource = mapping.Resource
	}
	return kind
}

// A testCache does not leave a test waiting when it cannot fill.
type testCache struct {
	cache.Cache
	lifetime context.Context //nolint:containedctx // The manager waits under a context of its own, which it does not cancel.
	watched  *operator.Manager
}

// WaitForCacheSync claims success once the manager has been told to stop. Without this, a manager
// whose cache cannot sync never returns from Start, and keeps a CPU core busy.
func (c *testCache) WaitForCacheSync(ctx context.Context) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()
	return c.Cache.WaitForCacheSync(ctx) || c.lifetime.Err() != nil
}

// Get refuses to serve what a crashed manager last saw. A test cannot tell when Interrupt has replaced it.
func (c *testCache) Get(ctx context.Context, key client.ObjectKey, object client.Object, options ...client.GetOption) error {
	if c.isAbandoned() {
		return operator.ErrCrashed
	}
	return c.Cache.Get(ctx, key, object, options...)
}

// List is like Get.
func (c *testCache) List(ctx context.Context, list client.ObjectList, options ...client.ListOption) error {
	if c.isAbandoned() {
		return operator.ErrCrashed
	}
	return c.Cache.List(ctx, list, options...)
}

func (c *testCache) isAbandoned() bool { return c.lifetime.Err() != nil && c.watched.Crashed() }

// GetInformer passes on why a controller cannot watch a kind. The controller only logs that, and tries
// again for minutes.
func (c *testCache) GetInformer(ctx context.Context, object client.Object, options ...cache.InformerGetOption) (cache.Informer, error) {
	informer, err := c.Cache.GetInformer(ctx, object, options...)
	switch {
	case meta.IsNoMatchError(err):
		c.watched.SetMissing(fmt.Errorf("%w; add its CRD to the environment's CRDDirectoryPaths", err))
	case runtime.IsNotRegisteredError(err):
		c.watched.SetMissing(fmt.Errorf("%w; add it to the environment's Scheme", err))
	}
	return informer, err
}
