package explain

import (
	"context"
	"fmt"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A Family is an object and the dependents that are deleted with it.
type Family struct {
	Root kube.Object
	// Unlisted holds the kinds that could not be listed. Dependents of those kinds are not in the
	// family, and the garbage collector cannot see them either.
	Unlisted []kube.ListError

	cluster Cluster
	began   time.Time
	members []kube.Object
	uids    sets.Set[types.UID]
}

// FamilyOf returns an object's family, or nil if the object is known to be gone. It must be called
// before the object is deleted, because once a dependent has gone, nothing links its own
// dependents to the family.
func (c Cluster) FamilyOf(ctx context.Context, scheme *runtime.Scheme, object client.Object, withDependents bool) (*Family, error) {
	f := &Family{cluster: c, began: time.Now()}
	err := persist(ctx, func() (err error) {
		if f.members, err = c.identify(ctx, scheme, []client.Object{object}); err != nil || len(f.members) == 0 {
			return err
		}
		if f.Root = f.members[0]; !withDependents {
			return nil
		}
		f.uids = sets.New(f.Root.UID)
		return f.addDependents(ctx)
	})
	if err != nil || len(f.members) == 0 {
		return nil, err
	}
	return f, nil
}

// addDependents adds, at any depth, the objects that have no owner outside the family.
func (f *Family) addDependents(ctx context.Context) error {
	api, err := f.cluster.Client.Discover(ctx)
	if err != nil {
		return requestFailed("the dependents of "+f.Root.String(), err)
	}
	namespace := ""
	if f.Root.Kind.Namespaced {
		namespace = f.Root.Namespace
	}
	listing := f.cluster.Client.List(ctx, api.Kinds, namespace)
	dependents := kube.ByOwner(listing.Objects)
	outside := func(owner metav1.OwnerReference) bool { return !f.uids.Has(owner.UID) }
	for i := 0; i < len(f.members); i++ {
		for _, o := range dependents[f.members[i].UID] {
			if !f.uids.Has(o.UID) && !slices.ContainsFunc(o.OwnerReferences, outside) {
				f.uids.Insert(o.UID)
				f.members = append(f.members, o)
			}
		}
	}
	// On an existing cluster, the user may not be allowed to see every kind.
	f.Unlisted = slices.DeleteFunc(listing.Failed, func(failed kube.ListError) bool { return kube.Refused(failed.Err) })
	if len(f.Unlisted) > 0 && !f.cluster.Client.Healthy(ctx) {
		return requestFailed("the dependents of "+f.Root.String(), f.Unlisted[0])
	}
	return nil
}

// Wait waits until the family is gone, with any members that it has gained meanwhile.
func (f *Family) Wait(ctx context.Context) error {
	for gone := 0; gone < len(f.members); {
		if err := f.cluster.awaitGone(ctx, f.members[gone:], f.began); err != nil || f.uids == nil {
			return err
		}
		gone = len(f.members)
		if err := persist(ctx, func() error { return f.addDependents(ctx) }); err != nil {
			return fmt.Errorf("%s is gone, but some of its dependents may remain: %w", f.Root, err)
		}
	}
	return nil
}
