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

// mostReads is the most objects of one kind that Find reads by name. For more, it lists the kind.
const mostReads = 32

// A Search is where to look for objects. The zero value finds nothing.
type Search struct {
	whole []Kind
	named map[Kind]sets.Set[types.NamespacedName]
}

// AddKinds adds every object of the given kinds to the search.
func (s *Search) AddKinds(kinds ...Kind) { s.whole = append(s.whole, kinds...) }

// AddNames adds the objects with the given names to the search.
func (s *Search) AddNames(kind Kind, names ...types.NamespacedName) {
	if s.named == nil {
		s.named = map[Kind]sets.Set[types.NamespacedName]{}
	}
	if s.named[kind] == nil {
		s.named[kind] = sets.New[types.NamespacedName]()
	}
	s.named[kind].Insert(names...)
}

// AddObjects adds objects to the search by name, so it also finds a new object of the same name.
func (s *Search) AddObjects(objects ...Object) {
	for _, o := range objects {
		s.AddNames(o.Kind, types.NamespacedName{Namespace: o.Namespace, Name: o.Name})
	}
}

// Covers reports whether Find would return an object if it existed, whatever version o's kind has.
func (s Search) Covers(o Object) bool {
	sameResource := func(kind Kind) bool { return kind.GroupResource() == o.Kind.GroupResource() }
	for kind, names := range s.named {
		if sameResource(kind) && names.Has(types.NamespacedName{Namespace: o.Namespace, Name: o.Name}) {
			return true
		}
	}
	return slices.ContainsFunc(s.whole, sameResource)
}

// Find is like List, but returns what a Search asks for. It reads objects by name where it can,
// because such a read goes straight to etcd. A list waits for the API server's cache to catch up,
// which takes up to 100 ms if the kind has just been listed.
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

// AwaitChange waits until one of the listed objects in a namespace changes, or a new object
// of one of their kinds appears. It also returns if a request fails or ctx ends. With no
// objects, it waits for ctx.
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
			// The watch begins with an Added event for each existing object. Skip
			// those that are unchanged.
			for event := range events.ResultChan() {
				if o, isObject := event.Object.(metav1.Object); !isObject || event.Type != watch.Added || versions[o.GetUID()] != o.GetResourceVersion() {
					break
				}
			}
			return nil
		})
	}
	// A watch does not report an object that was deleted before it began, so check for that.
	if maps.Equal(c.Find(ctx, search, namespace).Versions(), versions) {
		<-ctx.Done()
	}
}
