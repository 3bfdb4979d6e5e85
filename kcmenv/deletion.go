package kcmenv

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/client"
)

// WaitForDeletion waits until the objects are gone. It does not delete them. The objects
// may be typed, unstructured or metadata-only.
//
// Objects are matched by UID, so a new object with the same name does not prolong the wait.
// An object without a UID stands for whichever object has its name at the time of the call.
//
// If ctx has no deadline, the wait is limited to 30 seconds. When ctx ends, WaitForDeletion
// takes up to five more seconds to find out why the objects remain. It returns the causes
// in an error that wraps ctx's error:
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

// DeleteAndWait deletes obj, and waits until it and everything that it owns, directly or
// indirectly, are gone. It does not wait for a dependent that also has another owner, and
// with the orphan policy it waits for no dependents. The default propagation policy is
// background, even for a Job.
//
// It is not an error if obj has been deleted already, and the wait then covers whatever is left of its
// dependents. On a cluster that kcmenv did not start, those whose own owner is gone by then cannot
// be found. The time limit and the error are as for [Environment.WaitForDeletion].
func (e *Environment) DeleteAndWait(ctx context.Context, obj client.Object, opts ...client.DeleteOption) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.DeleteAndWait(ctx, obj, *new(client.DeleteOptions).ApplyOptions(opts).AsDeleteOptions())
}

// Reset takes the cluster back to how Start left it. It deletes every object that was created since,
// and removes finalizers where necessary. It undoes the changes to the other objects, and brings
// back those that were deleted. If ctx has no deadline, it gives up after 30 seconds, with an error
// that names what is left.
//
// Reset leaves alone what the control plane maintains, and what controllers make for the objects that
// it keeps. It also keeps what [Environment.ServiceAccountConfig] has applied.
//
// On an existing cluster, Reset returns an error, unless the kcmenv command runs that cluster.
func (e *Environment) Reset(ctx context.Context) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.Reset(ctx)
}
