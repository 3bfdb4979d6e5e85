package explain

import (
	"context"
	"fmt"
	"slices"
	"time"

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

// FamilyOf returns an object's family, or nil if nothing is known of the object. Once a dependent
// has gone, only the deletion log links its own dependents to the family.
func (c Cluster) FamilyOf(ctx context.Context, scheme *runtime.Scheme, object client.Object, withDependents bool) (*Family, error) {
	f := &Family{cluster: c, began: time.Now()}
	err := persist(ctx, func() error {
		if err := f.findRoot(ctx, scheme, object); err != nil {
			return err
		}
		if f.Root.UID == "" || !withDependents {
			return nil
		}
		f.uids = sets.New(f.Root.UID)
		return f.addDependents(ctx)
	})
	if err != nil || f.Root.UID == "" {
		return nil, err
	}
	return f, nil
}

// findRoot takes an object without a UID for the one that has its name, or else last had it.
func (f *Family) findRoot(ctx context.Context, scheme *runtime.Scheme, object client.Object) error {
	described, err := f.cluster.describe(ctx, scheme, []client.Object{object}, true)
	if err != nil || len(described) == 0 {
		return err
	}
	root := described[0]
	root.UID, err = f.cluster.uidOf(ctx, root)
	if err != nil {
		return err
	}
	if root.UID == "" {
		f.cluster.Record.CatchUp()
		root.UID = f.cluster.Record.LastDeleted(root)
	}
	f.Root, f.members = root, []kube.Object{root}
	return nil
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
	// What the list lacks because the garbage collector has deleted it may not be logged yet.
	f.cluster.Record.CatchUp()
	listed := kube.UIDs(listing.Objects)
	collected := kube.Filter(f.cluster.Record.Collected(namespace), func(o kube.Object) bool { return !listed.Has(o.UID) })
	dependents := kube.Dependents(append(listing.Objects, collected...), f.uids, kube.EveryOwner)
	f.members = append(f.members, kube.Filter(dependents, func(o kube.Object) bool { return listed.Has(o.UID) })...)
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
