package operator

import (
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// A Handling is whom an informer's handler works for.
type Handling struct {
	// Controller is nil if the handler feeds no controller's queue.
	Controller *Controller
	// Own is set if the handler's requests name the objects themselves, as with the builder's For.
	Own bool
}

func (i *informer) AddEventHandler(handler cache.ResourceEventHandler) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{})
}

func (i *informer) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, period time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	return i.AddEventHandlerWithOptions(handler, cache.HandlerOptions{ResyncPeriod: &period})
}

func (i *informer) AddEventHandlerWithOptions(handler cache.ResourceEventHandler, options cache.HandlerOptions) (cache.ResourceEventHandlerRegistration, error) {
	watched := &watchedHandler{handler: handler, deletions: map[string]uint64{}}
	inner, err := i.SharedIndexInformer.AddEventHandlerWithOptions(watched, options)
	if err != nil {
		return nil, err
	}
	handle := &registration{ResourceEventHandlerRegistration: inner, made: time.Now()}
	handling := i.identify(handler)
	i.manager.operator.mu.Lock()
	defer i.manager.operator.mu.Unlock()
	i.handlers[handle] = watched
	if handling.Controller != nil {
		handling.Controller.watches.Insert(i.kind.GroupResource())
	}
	if handling.Controller != nil && handling.Own {
		handling.Controller.own = i.kind
	}
	return handle, nil
}

func (i *informer) RemoveEventHandler(handle cache.ResourceEventHandlerRegistration) error {
	i.manager.operator.locked(func() { delete(i.handlers, handle) })
	if ours, wrapped := handle.(*registration); wrapped {
		handle = ours.ResourceEventHandlerRegistration
	}
	return i.SharedIndexInformer.RemoveEventHandler(handle)
}

type registration struct {
	cache.ResourceEventHandlerRegistration
	made time.Time
}

func (r *registration) HasSynced() bool {
	return syncsSoon(r.ResourceEventHandlerRegistration.HasSynced, r.made)
}

// A watchedHandler notes each event once its handler has returned.
type watchedHandler struct {
	handler cache.ResourceEventHandler
	seen    track.Seen
	// deletions holds the resource version of the last deletion in each home that the handler may not have
	// seen yet. An object that has come and gone is in no list, so nothing else shows that it is due.
	deletions map[string]uint64
}

func (h *watchedHandler) OnAdd(object any, initial bool) {
	h.handler.OnAdd(object, initial)
	h.seen.Note(metadataOf(object), false)
}

func (h *watchedHandler) OnUpdate(old, object any) {
	h.handler.OnUpdate(old, object)
	h.seen.Note(metadataOf(object), false)
}

func (h *watchedHandler) OnDelete(object any) {
	h.handler.OnDelete(object)
	h.seen.Note(metadataOf(object), true)
}

// unseenDeletions returns the homes of those that a handler has yet to deal with.
func (i *informer) unseenDeletions(handler *watchedHandler) []string {
	newest := handler.seen.Newest()
	i.manager.operator.mu.Lock()
	defer i.manager.operator.mu.Unlock()
	maps.DeleteFunc(handler.deletions, func(_ string, version uint64) bool { return version <= newest })
	return slices.Collect(maps.Keys(handler.deletions))
}

func metadataOf(object any) metav1.Object {
	if missed, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = missed.Obj
	}
	if metadata, ok := object.(metav1.Object); ok {
		return metadata
	}
	return &metav1.ObjectMeta{}
}

// A changeNoter notes the changes that an informer sees, whoever has made them.
type changeNoter struct{ *informer }

func (n changeNoter) OnAdd(object any, initial bool) {
	if !initial {
		n.manager.noteSeen(n.kind, metadataOf(object))
	}
}

func (n changeNoter) OnUpdate(old, object any) {
	if metadataOf(old).GetResourceVersion() != metadataOf(object).GetResourceVersion() {
		n.manager.noteSeen(n.kind, metadataOf(object))
	}
}

func (n changeNoter) OnDelete(object any) {
	gone := metadataOf(object)
	n.manager.noteSeen(n.kind, gone)
	n.manager.operator.locked(func() {
		for _, handler := range n.handlers {
			handler.deletions[scope.Home(gone.GetNamespace(), gone.GetName())] = kube.VersionOf(gone.GetResourceVersion())
		}
	})
}
