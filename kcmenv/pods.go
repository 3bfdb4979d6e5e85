package kcmenv

import (
	"context"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// A PodState says how a pod on a simulated node behaves. It is also the value of the
// annotation "kcmenv/pod-state", which may be set on a pod or on its namespace.
//
// A state is for a pod's main containers, unless [PodState.ForImage] or [PodState.ForContainer] limits it.
type PodState string

// These are the pod states, apart from those that [PodExited] returns.
const (
	// PodReady is the default: the containers run, and are ready.
	PodReady PodState = "Ready"
	// PodPending means that the pod is scheduled, but no container has started.
	PodPending PodState = "Pending"
	// PodUnready means that the pod is running, but fails its readiness probe.
	PodUnready PodState = "Unready"
	// PodCrashing means that the containers have failed and are waiting to be restarted.
	PodCrashing PodState = "CrashLoopBackOff"
	// PodNoImage means that the containers' images cannot be pulled.
	PodNoImage PodState = "ImagePullBackOff"
	// PodOOMKilled ends the containers once, for lack of memory. The restart policy decides the rest.
	PodOOMKilled PodState = "OOMKilled"
	// PodManual leaves the pod to the test, which must write its status and confirm its deletion.
	PodManual PodState = "Manual"
)

// PodExited returns the state in which a pod's containers exit once with the given code,
// from 0 to 255. Depending on its restartPolicy, the pod then succeeds, fails, or restarts
// the containers and keeps running.
func PodExited(code int32) PodState { return PodState(kubelet.Exited(code)) }

// ForImage limits the state to containers with that image, which may be init containers or sidecars.
//
// A limited state replaces only one with the same limit, and overrules one with none. If two
// limits cover a container, the later counts. [PodReady] with no limit clears them all.
func (s PodState) ForImage(image string) PodState {
	return s + PodState(kubelet.Option(kubelet.ImageKey, image))
}

// ForContainer limits the state to the container of that name, which may be an init container
// or a sidecar. Limits work as for [PodState.ForImage].
func (s PodState) ForContainer(name string) PodState {
	return s + PodState(kubelet.Option(kubelet.ContainerKey, name))
}

// WithMessage sets the containers' termination or waiting message, which may be any text.
func (s PodState) WithMessage(text string) PodState {
	return s + PodState(kubelet.Option(kubelet.MessageKey, text))
}

// SetPodState sets the state of pods on simulated nodes, and returns once their status has
// been written. obj is a pod, a workload or a namespace.
//
// For a pod, it goes by the name. It waits for the pod if that does not exist yet, and for its
// replacement if it is terminating. A pod that appears meanwhile starts in the state.
//
// For a workload, such as a Deployment or a Job, it sets the state of the live pods, and waits for
// one if there is none yet. Pods that the workload creates later are not affected. For a namespace,
// the state applies to every pod there, now or later, that has no state of its own.
//
// It is an error to ask for a state that a pod can no longer reach, such as PodPending
// after the pod has started. If obj is a namespace, such pods are skipped instead. To test a
// bad rollout, set PodNoImage.ForImage on the namespace.
//
// If ctx has no deadline, the wait is limited to 30 seconds. After a time-out, the error
// gives the causes, as for [Environment.WaitForReady].
func (e *Environment) SetPodState(ctx context.Context, obj client.Object, state PodState) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.SetPodState(ctx, obj, string(state))
}

// SetNodeReady takes a simulated node down, or brings it back up. It returns once the node
// and its pods show the change. While a node is down, it is tainted, its pods are not
// ready, and the deletion of those pods does not complete.
func (e *Environment) SetNodeReady(ctx context.Context, name string, ready bool) error {
	c, err := e.running()
	if err != nil {
		return err
	}
	return c.SetNodeReady(ctx, name, ready)
}

// WaitForReady waits until the objects exist and are ready. It looks them up by name, and does not
// modify them. It does not need simulated nodes, and also works on an existing cluster.
//
// A pod must be Ready or have succeeded, a workload must be fully rolled out, and a Job
// must be complete. A PersistentVolumeClaim must be bound. A Service needs a ready endpoint
// for each port if it has a selector, and an address if it is a load balancer. A CRD must be
// established, and a built-in kind with nothing to wait for need only exist. A custom kind needs
// a true Ready condition for its current generation, or a true Available if it has no Ready.
// If a Job or pod has failed, or a Deployment has exceeded its progress deadline, WaitForReady
// returns an error without waiting any longer.
//
// If ctx has no deadline, the wait is limited to 30 seconds. When ctx ends, WaitForReady
// takes up to five more seconds to find out why the objects are not ready. It returns the
// causes in an error that wraps ctx's error:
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
