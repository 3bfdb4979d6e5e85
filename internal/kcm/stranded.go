package kcm

import (
	"context"
	"errors"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	firstRetry   = 50 * time.Millisecond
	longestRetry = 10 * time.Second
)

// collectStranded collects the dependents that were left behind because their owners' CRD was
// deleted around a restart. A collector that never saw a kind cannot tell that owners of that kind
// are gone, so their dependents would stay for ever. On a real cluster, the collector would have
// seen those owners being deleted.
func (c *collector) collectStranded(ctx context.Context) {
	_, removed := c.crds.snapshot()
	if len(removed) == 0 {
		return
	}
	client, err := kube.NewClient(c.Collector)
	if err != nil {
		return // Unlikely, since the process has just started with the same config.
	}
	defer client.Close()
	for pause := firstRetry; ; pause = min(2*pause, longestRetry) {
		err := releaseFrom(ctx, client, removed)
		if ctx.Err() != nil {
			return
		} else if err == nil {
			c.crds.forget(removed)
			return
		}
		// The first failure is often just a conflict, so only the second is logged.
		if pause == 2*firstRetry {
			c.Logger.Error(err, "cannot collect the children of a deleted CRD's objects; still trying")
		}
		if !kube.Sleep(ctx, pause) {
			return
		}
	}
}

// releaseFrom deletes each object whose owners are all of removed kinds. If an object has other
// owners too, it only loses its references to the removed kinds.
func releaseFrom(ctx context.Context, client *kube.Client, removed removals) error {
	api, err := client.Discover(ctx)
	if err != nil {
		return err
	}
	listing := client.List(ctx, api.Kinds, "")
	stranded := kube.Filter(listing.Objects, func(o kube.Object) bool {
		return !o.Terminating() && len(removed.ownersLeft(o)) < len(o.OwnerReferences)
	})
	err = kube.ForEach(stranded, func(listed kube.Object) error {
		// Read the object first, as the garbage collector does. The deletion log takes the reason
		// for the deletion from that read.
		o, exists, err := client.Get(ctx, listed.Kind, listed.Namespace, listed.Name, listed.UID)
		others := removed.ownersLeft(o)
		if !exists || len(others) == len(o.OwnerReferences) {
			return err
		}
		if len(others) > 0 {
			return client.SetOwners(ctx, o, others, metav1.PatchOptions{})
		}
		return client.Delete(ctx, o, metav1.DeleteOptions{PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)})
	})
	for _, failed := range listing.Failed {
		err = errors.Join(err, failed)
	}
	return err
}

// ownersLeft returns o's owner references, less those to removed kinds. It keeps such a reference
// if o was created after the removal, since a real cluster would not act on it either.
func (r removals) ownersLeft(o kube.Object) []metav1.OwnerReference {
	return slices.DeleteFunc(slices.Clone(o.OwnerReferences), func(owner metav1.OwnerReference) bool {
		at, removed := r[schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind)]
		return removed && !o.CreationTimestamp.After(at)
	})
}
