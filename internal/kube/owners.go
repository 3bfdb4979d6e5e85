package kube

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// ByOwner returns objects by the UID of each of their owners.
func ByOwner(objects []Object) map[types.UID][]Object {
	dependents := map[types.UID][]Object{}
	for _, o := range objects {
		for _, owner := range o.OwnerReferences {
			dependents[owner.UID] = append(dependents[owner.UID], o)
		}
	}
	return dependents
}

// A Belonging tells, from which of an object's owners are in a family, whether the object is too.
type Belonging func(o Object, family sets.Set[types.UID]) bool

// AnyOwner has an object belong to a family that has one of its owners.
func AnyOwner(Object, sets.Set[types.UID]) bool { return true }

// EveryOwner has an object belong to a family only if it would be deleted along with that family.
func EveryOwner(o Object, family sets.Set[types.UID]) bool {
	return !slices.ContainsFunc(o.OwnerReferences, func(owner metav1.OwnerReference) bool { return !family.Has(owner.UID) })
}

// Dependents returns those of the objects that belong to a family at any depth, nearest first. It
// adds their UIDs to family, and leaves out the objects that were in it already.
func Dependents(objects []Object, family sets.Set[types.UID], belongs Belonging) (found []Object) {
	owned := ByOwner(objects)
	for queue := sets.List(family); len(queue) > 0; queue = queue[1:] {
		for _, o := range owned[queue[0]] {
			if !family.Has(o.UID) && belongs(o, family) {
				family.Insert(o.UID)
				found = append(found, o)
				queue = append(queue, o.UID)
			}
		}
	}
	return found
}

// UIDs returns the objects' UIDs.
func UIDs(objects []Object) sets.Set[types.UID] {
	uids := sets.New[types.UID]()
	for _, o := range objects {
		uids.Insert(o.UID)
	}
	return uids
}

// OwnerKind returns the kind that an owner reference names, and whether it is served.
func (a API) OwnerKind(owner metav1.OwnerReference) (Kind, bool) {
	return a.Find(schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind())
}

// OwnedPods returns the pods that an object owns, at any depth.
func (c *Client) OwnedPods(ctx context.Context, owner Object) ([]corev1.Pod, error) {
	api, err := c.Discover(ctx)
	if err != nil {
		return nil, err
	}
	list, err := c.CoreV1().Pods(owner.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	var objects []Object
	for _, pod := range list.Items {
		objects = append(objects, Object{Kind: PodKind(), ObjectMeta: pod.ObjectMeta})
	}
	// Read only the pods' owners and theirs, which is far quicker than listing every kind.
	read := UIDs(objects).Insert(owner.UID)
	for i := 0; i < len(objects); i++ {
		for _, reference := range objects[i].OwnerReferences {
			kind, served := api.OwnerKind(reference)
			if !served || read.Has(reference.UID) {
				continue
			}
			read.Insert(reference.UID)
			above, exists, err := c.Get(ctx, kind, objects[i].Namespace, reference.Name, reference.UID)
			if err != nil {
				return nil, err
			}
			if exists {
				objects = append(objects, above)
			}
		}
	}
	owned := UIDs(Dependents(objects, sets.New(owner.UID), AnyOwner))
	return slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return !owned.Has(pod.UID) }), nil
}

// An OwnerSearch is the result of looking for an owner.
type OwnerSearch struct {
	Kind Kind
	// Namespace is set if the owner was found in one.
	Namespace string
	// UnownedNamesake is set if only other objects have the owner's name, and none of them has an owner.
	UnownedNamesake bool
}

// FindOwner looks for an owner in every namespace.
func (c *Client) FindOwner(ctx context.Context, owner metav1.OwnerReference) (OwnerSearch, error) {
	api, err := c.Discover(ctx)
	kind, served := api.OwnerKind(owner)
	if err == nil && !served {
		err = fmt.Errorf("the API server serves no kind %q", owner.Kind)
	}
	if err != nil {
		return OwnerSearch{}, err
	}
	named := fields.OneTermEqualSelector(metav1.ObjectNameField, owner.Name).String()
	list, err := c.resource(kind, "").List(ctx, metav1.ListOptions{FieldSelector: named, Limit: noLimit})
	if err != nil {
		return OwnerSearch{}, err
	}
	unowned := len(list.Items) > 0
	for _, item := range list.Items {
		if item.UID == owner.UID {
			return OwnerSearch{Kind: kind, Namespace: item.Namespace}, nil
		}
		unowned = unowned && len(item.OwnerReferences) == 0
	}
	return OwnerSearch{Kind: kind, UnownedNamesake: unowned}, nil
}
