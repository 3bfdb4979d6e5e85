package interrupt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// derived holds the kinds in which Kubernetes' controllers keep their own books. What those hold
// depends on timing, and shows in the pods too.
var derived = []string{"replicasets.apps", "controllerrevisions.apps", "endpoints", "endpointslices.discovery.k8s.io"}

// A snapshot holds a run's objects at one moment.
type snapshot struct {
	page
	kinds   map[schema.GroupResource]kube.Kind
	present map[types.UID]found
}

type found struct {
	kube.Object
	content *unstructured.Unstructured
}

// look lists from the API server's cache, which is current once the cluster has settled.
func (j *journal) look(ctx context.Context) (snapshot, error) {
	api, err := j.client.Discover(ctx)
	if err != nil {
		return snapshot{}, err
	}
	s := snapshot{page: j.page(), kinds: map[schema.GroupResource]kube.Kind{}, present: map[types.UID]found{}}
	for _, kind := range api.Kinds {
		s.kinds[kind.GroupResource()] = kind
	}
	var mu sync.Mutex
	return s, kube.ForEach(s.places(), func(place kube.Object) error {
		objects, err := j.readAll(ctx, place)
		mu.Lock()
		defer mu.Unlock()
		for _, object := range objects {
			s.present[object.GetUID()] = found{content: &object, Object: kube.Object{Kind: place.Kind, ObjectMeta: metav1.ObjectMeta{
				Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID(), ResourceVersion: object.GetResourceVersion(),
				Finalizers: object.GetFinalizers(), OwnerReferences: object.GetOwnerReferences(),
				DeletionTimestamp: object.GetDeletionTimestamp(), DeletionGracePeriodSeconds: object.GetDeletionGracePeriodSeconds(),
			}}}
		}
		return err
	})
}

// places returns the objects to read. One with no name stands for a collection.
func (s snapshot) places() (places []kube.Object) {
	for _, ref := range s.collections {
		if kind := s.kinds[ref.GroupResource()]; kind.Deletable {
			places = append(places, kube.Named(kind, ref.Namespace, ""))
		}
	}
	for ref, e := range s.entries {
		if !s.namespaces.Has(e.Namespace) {
			e.Kind.Name = s.kinds[ref.GroupResource()].Name
			places = append(places, e.Object)
		}
	}
	return places
}

func (j *journal) readAll(ctx context.Context, place kube.Object) ([]unstructured.Unstructured, error) {
	if place.Name != "" {
		object, err := j.read(ctx, place)
		if object == nil {
			return nil, err
		}
		return []unstructured.Unstructured{*object}, nil
	}
	list, err := j.client.Whole(place).List(ctx, track.FromCache())
	if err != nil {
		return nil, client.IgnoreNotFound(err)
	}
	return list.Items, nil
}

// objects returns every object that the run has had, for comparison.
func (j *journal) objects(ctx context.Context, masks outcome.Masks, except sets.Set[types.UID]) (all []outcome.Object, _ error) {
	s, err := j.look(ctx)
	if err != nil {
		return nil, fmt.Errorf("read how the run has ended: %w", err)
	}
	add := func(uid types.UID, ref audit.Ref, content *unstructured.Unstructured) {
		e, written := s.entries[ref]
		if ref.Chatter() || !written && slices.ContainsFunc(derived, ref.Is) {
			return
		}
		kind := schema.GroupKind{Group: ref.APIGroup, Kind: cmp.Or(s.kinds[ref.GroupResource()].Name, ref.Resource)}
		object := outcome.Object{Kind: kind, Namespace: ref.Namespace, Name: ref.Name, Created: !e.isOlder(uid), Deleted: content == nil}
		if content != nil {
			object.Fields = fieldsOf(content)
		}
		if content != nil && !object.Created {
			// The masks come first, since a time that is set anew changes only if the second has.
			object.Fields = outcome.Changes(masks.Fields(fieldsOf(e.before)), masks.Fields(object.Fields))
		}
		all = append(all, object)
	}
	for uid, o := range s.present {
		add(uid, audit.RefOf(o.Object), o.content)
	}
	for uid, d := range s.deleted {
		if _, held := s.present[uid]; !held && !except.Has(uid) {
			add(uid, d.Ref, nil)
		}
	}
	slices.SortFunc(all, func(a, b outcome.Object) int { return cmp.Compare(a.Name, b.Name) })
	return all, nil
}

// isOlder reports whether an object with the entry's name was there before the run.
func (e entry) isOlder(uid types.UID) bool { return e.before != nil && e.before.GetUID() == uid }
