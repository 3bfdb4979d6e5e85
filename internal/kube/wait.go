package kube

import (
	"context"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

const (
	// DefaultTimeout bounds a call whose context has no deadline. It allows for the
	// stock namespace controller's second and third passes.
	DefaultTimeout = 30 * time.Second

	firstPause   = 2 * time.Millisecond
	longestPause = 250 * time.Millisecond
	// pauseShare is the part of the time waited so far that the next pause takes.
	pauseShare = 10
)

// Poll calls done until it is true or fails. It looks often at first, so that a
// quick outcome is seen within a tenth of its time and a slow one costs little.
func Poll(ctx context.Context, done func() (bool, error)) error {
	for began := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(min(firstPause+time.Since(began)/pauseShare, longestPause)):
		}
	}
}

// WithDefaultTimeout gives ctx a deadline if it has none.
func WithDefaultTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// A ListWatcher is a typed or metadata client of one resource.
type ListWatcher[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// NewInformer returns an informer, to be run, that calls changed with each
// object's new state, and with its last one once it is gone.
func NewInformer[T, L runtime.Object](source ListWatcher[L], example T, changed func(object T, gone bool)) cache.Controller {
	notify := func(gone bool) func(any) {
		return func(object any) {
			if tombstone, ok := object.(cache.DeletedFinalStateUnknown); ok {
				object = tombstone.Obj
			}
			if typed, ok := object.(T); ok {
				changed(typed, gone)
			}
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				return source.List(ctx, options)
			},
			WatchFuncWithContext: source.Watch,
		},
		ObjectType: example,
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    notify(false),
			UpdateFunc: func(_, object any) { notify(false)(object) },
			DeleteFunc: notify(true),
		},
	})
	return informer
}
