package kube

import (
	"context"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
)

// mostReads is how many objects of one kind are read by name, and not listed.
const mostReads = 32

// A Search is where to look for objects. The zero value finds nothing.
type Search struct {
	whole []Kind
	named map[Kind]sets.Set[types.NamespacedName]
}

// AddKinds has the search list kinds.
func (s *Search) AddKinds(kinds ...Kind) { s.whole = append(s.whole, kinds...) }

// AddNames has the search look for objects by name.
func (s *Search) AddNames(kind Kind, names ...types.NamespacedName) {
	if s.named == nil {
		s.named = map[Kind]sets.Set[types.NamespacedName]{}
	}
	if s.named[kind] == nil {
		s.named[kind] = sets.New[types.NamespacedName]()
	}
	s.named[kind].Insert(names...)
}

// AddObjects has the search look for objects again, or for their successors.
func (s *Search) AddObjects(objects ...Object) {
	for _, o := range objects {
		s.AddNames(o.Kind, types.NamespacedName{Namespace: o.Namespace, Name: o.Name})
	}
}

// Find is List for a Search. It reads objects by name where it can, because that goes straight to etcd. A list
// waits for the API server's cache to catch up, which takes up to 100 ms if the kind has just been listed.
func (c *Client) Find(ctx context.Context, search Search, namespace string) Listing {
	whole, named := slices.Clone(search.whole), []Object{}
	for kind, names := range search.named {
		if slices.Contains(whole, kind) || !kind.listedIn(namespace) {
			continue
		} else if len(names) > mostReads {
			whole = append(whole, kind)
			continue
		}
		for name := range names {
			named = append(named, Object{Kind: kind, ObjectMeta: metav1.ObjectMeta{Namespace: name.Namespace, Name: name.Name}})
		}
	}
	listing := c.List(ctx, whole, namespace)
	var mu sync.Mutex
	seen, failed := listing.Versions(), map[Kind]ListError{}
	_ = ForEach(named, func(wanted Object) error { // The errors are in failed.
		ctx, cancel := context.WithTimeout(ctx, listTimeout)
		defer cancel()
		o, exists, err := c.Get(ctx, wanted.Kind, wanted.Namespace, wanted.Name, "")
		mu.Lock()
		defer mu.Unlock()
		if err != nil {
			failed[wanted.Kind] = ListError{Kind: wanted.Kind, Err: err}
		} else if exists && seen[o.UID] == "" {
			seen[o.UID], listing.Objects = o.ResourceVersion, append(listing.Objects, o)
		}
		return nil
	})
	listing.Failed = slices.AppendSeq(listing.Failed, maps.Values(failed))
	return listing
}

// Versions returns each object's resource version.
func (l Listing) Versions() map[types.UID]string {
	versions := map[types.UID]string{}
	for _, o := range l.Objects {
		versions[o.UID] = o.ResourceVersion
	}
	return versions
}

// AwaitChange returns when one of a namespace's listed objects has changed, or another of their
// kinds has come. It also returns when a request fails, or ctx ends. With no objects, it waits for ctx.
func (c *Client) AwaitChange(ctx context.Context, listed Listing, namespace string) {
	ctx, changed := context.WithCancel(ctx)
	var watches errgroup.Group
	defer watches.Wait() //nolint:errcheck // They return no errors.
	defer changed()
	var search Search
	search.AddObjects(listed.Objects...)
	versions := listed.Versions()
	for kind := range search.named {
		events, err := c.resource(kind, namespace).Watch(ctx, metav1.ListOptions{ResourceVersion: "0"})
		if err != nil {
			return
		}
		watches.Go(func() error {
			defer changed()
			defer events.Stop()
			// It begins with the objects that are there.
			for event := range events.ResultChan() {
				if o, isObject := event.Object.(metav1.Object); !isObject || event.Type != watch.Added || versions[o.GetUID()] != o.GetResourceVersion() {
					break
				}
			}
			return nil
		})
	}
	// A watch says nothing of an object that went before it began.
	if maps.Equal(c.Find(ctx, search, namespace).Versions(), versions) {
		<-ctx.Done()
	}
}
