package kcmenv

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// WaitForDeletion waits until the objects are gone. It deletes nothing. They may
// be typed, unstructured or metadata-only. It goes by UID, so a successor of the
// same name does not count; an object without one stands for whatever has its name now.
//
// It waits for 30 seconds if ctx has no deadline. When ctx ends, it takes up to five
// more to find the causes, and returns them in an error that wraps ctx's:
//
//	namespace "shop" is still terminating after 10s:
//	  Widget shop/cart: finalizer "example.com/cleanup" remains; is its controller running?
func (e *Environment) WaitForDeletion(ctx context.Context, objs ...client.Object) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.WaitForDeletion(ctx, objs...)
}

// DeleteAndWait deletes obj, and waits for it and for everything that it owns, at any
// depth. It does not wait for a dependent that has another owner too, or for any
// under the orphan policy. The default policy is background, also for a Job.
//
// Call it in place of Delete, since a child that has gone no longer leads to its own
// children. An obj that is gone already is no error. The wait and its error are as in WaitForDeletion.
func (e *Environment) DeleteAndWait(ctx context.Context, obj client.Object, opts ...client.DeleteOption) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.DeleteAndWait(ctx, obj, *new(client.DeleteOptions).ApplyOptions(opts).AsDeleteOptions())
}

// Reset removes every object created since Start returned, cluster-scoped ones
// included, and strips finalizers where it must. It keeps what Start installed and
// what the control plane maintains, but does not restore those if a test changed
// or deleted them. The simulated nodes and the default StorageClass are restored. It
// tries for 30 seconds if ctx has no deadline, and refuses on an existing cluster
// other than one of the kcmenv command's.
func (e *Environment) Reset(ctx context.Context) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.Reset(ctx)
}
