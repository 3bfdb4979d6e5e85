package managers

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"sync"

	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/operator"
)

// A watchedManager has each controller that is added to it report to package operator.
//
// controller-runtime has no hook for that. Its controller is a struct in an internal package, whose
// exported fields are set by reflection. Its unexported fields are only read.
type watchedManager struct {
	manager.Manager
	watched *operator.Manager

	mu sync.Mutex
	// byQueue holds the controllers by the address of their queue.
	byQueue map[uintptr]*operator.Controller
}

func newWatchedManager(lifetime context.Context, watched *operator.Manager, config *rest.Config, options manager.Options) (manager.Manager, error) {
	m := &watchedManager{watched: watched, byQueue: map[uintptr]*operator.Controller{}}
	options.NewCache = m.newCache(lifetime, options.NewCache)
	// A successor would otherwise have to wait for the lease to run out.
	options.LeaderElectionReleaseOnCancel = true
	// The manager stores its cache in these options, where a successor would find it.
	if options.Client.Cache != nil {
		options.Client.Cache = ptr.To(*options.Client.Cache)
	}
	inner, err := manager.New(watched.Config(config), options)
	m.Manager = inner
	return m, err
}

type newQueue = func(string, workqueue.TypedRateLimiter[reconcile.Request]) workqueue.TypedRateLimitingInterface[reconcile.Request]

// Add implements manager.Manager.
func (m *watchedManager) Add(runnable manager.Runnable) error {
	if value := reflect.Indirect(reflect.ValueOf(runnable)); isFrom(value, "controller", "Controller") {
		m.watch(value)
	}
	return m.Manager.Add(runnable)
}

// isFrom reports whether a value has a generic type from one of controller-runtime's internal packages.
func isFrom(value reflect.Value, pkg, name string) bool {
	return value.Kind() == reflect.Struct &&
		strings.HasSuffix(value.Type().PkgPath(), "controller-runtime/pkg/internal/"+pkg) && strings.HasPrefix(value.Type().Name(), name+"[")
}

// field returns the address of an exported field, or nil if it has another type or is missing.
func field[T any](value reflect.Value, name string) *T {
	found := value.FieldByName(name)
	if !found.CanSet() {
		return nil
	}
	address, _ := found.Addr().Interface().(*T)
	return address
}

func (m *watchedManager) watch(controller reflect.Value) {
	name := ptr.Deref(field[string](controller, "Name"), "")
	do, makeQueue := field[reconcile.Reconciler](controller, "Do"), field[newQueue](controller, "NewQueue")
	if do == nil || makeQueue == nil {
		m.watched.SetBlind(fmt.Errorf("controller %q cannot be watched, because its requests are not of the type reconcile.Request, "+
			"or this version of controller-runtime is unknown; use Eventually for an operator that has it", name))
		return
	}
	c := m.watched.NewController(name)
	reconciler, makeInner := *do, *makeQueue
	*do = reconcile.Func(func(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
		return c.Reconcile(ctx, request, reconciler)
	})
	*makeQueue = func(name string, limiter workqueue.TypedRateLimiter[reconcile.Request]) workqueue.TypedRateLimitingInterface[reconcile.Request] {
		// The controller holds its lock now, and is about to start its sources.
		q := newWatchedQueue(c, makeInner(name, limiter), limiter, watchesKinds(controller))
		m.mu.Lock()
		defer m.mu.Unlock()
		m.byQueue[reflect.ValueOf(q).Pointer()] = c
		return q
	}
}

// inside returns what an interface or a pointer leads to, or the zero Value.
func inside(value reflect.Value) reflect.Value {
	for value.Kind() == reflect.Interface || value.Kind() == reflect.Pointer {
		value = value.Elem()
	}
	return value
}

// watchesKinds reports whether a controller has a source that needs a cache.
func watchesKinds(controller reflect.Value) bool {
	sources := controller.FieldByName("startWatches")
	for i := 0; sources.Kind() == reflect.Slice && i < sources.Len(); i++ {
		if isFrom(inside(sources.Index(i)), "source", "Kind") {
			return true
		}
	}
	return false
}

var errUnmanaged = errors.New("a controller cannot be watched, because it uses the manager's cache but was not given to the manager itself; " +
	"make it with the builder or controller.New, from the manager that setup gets")

// identify finds out whose queue an informer's handler feeds.
func (m *watchedManager) identify(handler toolscache.ResourceEventHandler) operator.Handling {
	value := inside(reflect.ValueOf(handler))
	if !isFrom(value, "source", "EventHandler") {
		return operator.Handling{}
	}
	var handling operator.Handling
	if queue := inside(value.FieldByName("queue")); queue.CanAddr() {
		m.mu.Lock()
		handling.Controller = m.byQueue[queue.Addr().Pointer()]
		m.mu.Unlock()
	}
	if handling.Controller == nil {
		m.watched.SetBlind(errUnmanaged)
	}
	if enqueuer := inside(value.FieldByName("handler")); enqueuer.IsValid() {
		handling.Own = strings.Contains(enqueuer.Type().Name(), "EnqueueRequestForObject")
	}
	return handling
}
