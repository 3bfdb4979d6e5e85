package kcmenv

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// A PodState is how a pod on a simulated node behaves. It is also the value of the
// annotation "kcmenv/pod-state", on a pod or on its namespace.
type PodState string

// The states, besides those that [PodExited] returns.
const (
	// PodReady is the default: the containers run, and are ready.
	PodReady PodState = "Ready"
	// PodPending is scheduled, with no container started.
	PodPending PodState = "Pending"
	// PodUnready is running, and failing its readiness probe.
	PodUnready PodState = "Unready"
	// PodCrashing has containers that have failed, and wait to be restarted.
	PodCrashing PodState = "CrashLoopBackOff"
	// PodNoImage has containers whose images cannot be pulled.
	PodNoImage PodState = "ImagePullBackOff"
	// PodManual is left to the test, which writes its status and confirms its deletion.
	PodManual PodState = "Manual"
)

// PodExited makes a pod's containers exit once, with a code from 0 to 255. As its
// restartPolicy says, the pod then succeeds, fails, or restarts them and runs on.
func PodExited(code int32) PodState { return PodState(kubelet.Exited(code)) }

// SetPodState steers pods on simulated nodes, and returns once their status is written.
// obj is a pod, a workload or a namespace.
//
// For a workload, such as a Deployment or a Job, it steers the live pods, and waits until
// there is one. Pods that the workload makes later are not affected. For a namespace, it
// steers every pod there that has no state of its own, now and later.
//
// A state that a pod can no longer reach, such as PodPending once it has started, is an
// error for that pod. For a namespace, such a pod is passed over. So PodNoImage on a
// namespace stalls the next rollout, and leaves the old pods running.
//
// It waits for 30 seconds if ctx has no deadline, and explains a time-out as WaitForReady does.
func (e *Environment) SetPodState(ctx context.Context, obj client.Object, state PodState) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.SetPodState(ctx, obj, string(state))
}

// SetNodeReady takes a simulated node down, or brings it back, and returns once the node
// and its pods show it. A node that is down is tainted, its pods are not ready, and
// their deletion waits until it is back.
func (e *Environment) SetNodeReady(ctx context.Context, name string, ready bool) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.SetNodeReady(ctx, name, ready)
}

// WaitForReady waits until the objects exist and are ready. It goes by their names, and
// does not change them. It needs no simulated nodes, and works on an existing cluster.
//
// A pod must be Ready or have succeeded, a workload must be fully rolled out, and a Job
// must be complete. A claim must be bound. A Service needs a ready endpoint if it has
// a selector, and an address if it is a load balancer. Any other kind needs a true Ready
// or Available condition for its current generation. A failed Job or pod is an error at once.
//
// It waits for 30 seconds if ctx has no deadline. When ctx ends, it takes up to five
// more to find the causes, and returns them in an error that wraps ctx's:
//
//	statefulset "shop/db" is not ready after 10s:
//	  StatefulSet shop/db: 0 of 3 replicas are ready
//	  Pod shop/db-0: Pending; container "db" waits with CreateContainerConfigError: secret "password" not found
func (e *Environment) WaitForReady(ctx context.Context, objs ...client.Object) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.WaitForReady(ctx, objs...)
}
