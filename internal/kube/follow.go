package kube

import (
	"context"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
)

const relistPause = 100 * time.Millisecond

// A List is a list of objects, as a typed or metadata client returns it.
type List interface {
	runtime.Object
	metav1.ListInterface
}

// A Source is a typed or metadata client of one resource.
type Source[L List] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

// Follow lists and watches source until ctx ends. It calls changed with each new state of
// an object, and with its last state once it is gone. It calls listed after each attempt
// to list the objects.
//
// Follow is used instead of an informer, which would back off for up to a minute after the
// API server restarts.
func Follow[T metav1.Object, L List](ctx context.Context, source Source[L], changed func(object T, gone bool), listed func(error)) {
	known := map[types.UID]T{}
	report := func(object T, gone bool) {
		if known[object.GetUID()] = object; gone {
			delete(known, object.GetUID())
		}
		changed(object, gone)
	}
	for ; ctx.Err() == nil; Sleep(ctx, relistPause) {
		list, err := source.List(ctx, metav1.ListOptions{})
		if err != nil {
			listed(err)
			continue
		}
		present := map[types.UID]T{}
		_ = meta.EachListItem(list, func(item runtime.Object) error { // A List always has items.
			if object, ok := item.(T); ok {
				present[object.GetUID()] = object
			}
			return nil
		})
		// Report deletions first, because a new object may have taken a deleted one's name.
		for uid, object := range known {
			if _, exists := present[uid]; !exists {
				report(object, true)
			}
		}
		for _, object := range present {
			report(object, false)
		}
		listed(nil)

		events, err := source.Watch(ctx, metav1.ListOptions{ResourceVersion: list.GetResourceVersion()})
		if err != nil {
			continue
		}
		for event := range events.ResultChan() {
			if object, ok := event.Object.(T); ok {
				report(object, event.Type == watch.Deleted)
			}
		}
	}
}
