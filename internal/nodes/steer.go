package nodes

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// A LateError is returned if the context ends before some objects have reached the requested state.
type LateError struct {
	// Objects are pods, or a workload that has no live pod.
	Objects []kube.Object
}

func (e LateError) Error() string {
	return fmt.Sprintf("the status of %d pods, such as %s, has not been written", len(e.Objects), e.Objects[0])
}

// A Wish is the state that a test wants some pods, or a node, to be in. It has one of the two.
type Wish struct {
	// Target is a pod, a workload or a namespace for a PodState, and a node for a NodeState.
	Target    kube.Object
	PodState  kubelet.State
	NodeState string
}

// NodeWish returns the Wish that a node be ready, or down.
func NodeWish(name string, ready bool) Wish {
	wish := Wish{Target: kube.Named(kube.Core(nodeKind, false), "", name), NodeState: kubelet.NodeNotReady}
	if ready {
		wish.NodeState = kubelet.NodeReady
	}
	return wish
}

func (s *simulator) Steer(ctx context.Context, wish Wish, journal *Journal) error {
	switch {
	case wish.NodeState != "":
		return s.steerNode(ctx, wish.Target.Name, wish.NodeState, journal)
	case wish.Target.Kind.Is("namespaces"):
		return s.steerNamespace(ctx, wish.Target.Name, wish.PodState, journal)
	default:
		return s.steerPods(ctx, wish.Target, wish.PodState, journal)
	}
}

// steerPods sets the state of a pod, or of a workload's live pods.
func (s *simulator) steerPods(ctx context.Context, target kube.Object, state kubelet.State, journal *Journal) error {
	// Repeat until some pod has been annotated, because a workload's controller may delete any or
	// all of its pods meanwhile.
	for steered := new(atomic.Bool); !steered.Load(); {
		pods, err := s.podsOf(ctx, target)
		if err != nil {
			return err
		}
		err = eachPod(ctx, pods, func(o kube.Object) error {
			annotated := false
			err := s.withPod(ctx, o, func(pod *corev1.Pod) (_ bool, err error) {
				if target.IsPod() || kubelet.Live(pod) {
					err = s.annotatePod(ctx, pod, state, journal)
					annotated = err == nil
				}
				return true, err
			})
			if !annotated {
				return err
			}
			steered.Store(true)
			return s.withPod(ctx, o, func(pod *corev1.Pod) (bool, error) { return s.obeys(ctx, pod, state) })
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *simulator) annotatePod(ctx context.Context, pod *corev1.Pod, state kubelet.State, journal *Journal) error {
	if err := kubelet.Reachable(pod, state); err != nil {
		return err
	}
	if err := s.awaitKubelet(ctx, pod); err != nil && state != kubelet.Manual {
		return err
	}
	// The resource version makes the patch fail if the pod has changed since the checks above.
	return s.setState(ctx, kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta}, string(state), journal)
}

// awaitKubelet returns an error if the pod is bound to a node whose kubelet would not act for it.
// Otherwise it waits until the mirror has the current state of that node.
func (s *simulator) awaitKubelet(ctx context.Context, pod *corev1.Pod) error {
	name := pod.Spec.NodeName
	if name == "" {
		return nil
	}
	node, err := s.currentNode(ctx, name)
	if err != nil {
		return err
	}
	return kubelet.Idle(name, node)
}

// currentNode reads a node from the API server, and waits until the mirror has the same version. It
// returns nil if there is no such node.
func (s *simulator) currentNode(ctx context.Context, name string) (node *corev1.Node, _ error) {
	err := kube.Poll(ctx, func() (_ bool, err error) {
		if node, err = s.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{}); err != nil {
			node = nil
			return true, client.IgnoreNotFound(err)
		}
		known, exists := s.nodes.get("", name)
		return exists && known.ResourceVersion == node.ResourceVersion, nil
	})
	return node, err
}

// obeys reports whether a pod has reached a state. It runs the kubelet's step itself, and so knows
// that the status has been written.
func (s *simulator) obeys(ctx context.Context, pod *corev1.Pod, state kubelet.State) (bool, error) {
	if state == kubelet.Manual || pod.Spec.NodeName == "" {
		return state == kubelet.Manual, nil
	}
	if err := s.awaitKubelet(ctx, pod); err != nil {
		return false, err
	}
	blocked, err := s.syncPod(ctx, pod)
	// A blocked pod has not reached its state, with two exceptions. Ready only releases the pod,
	// which may go on waiting for other things. And once an exit has been carried out, the pod's
	// annotation no longer holds that state.
	own, _ := kubelet.AnnotatedState(pod.Annotations)
	return !blocked || state == kubelet.Ready || own != state, err
}

func (s *simulator) steerNamespace(ctx context.Context, name string, state kubelet.State, journal *Journal) error {
	namespace, err := s.client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	o := kube.Object{Kind: kube.NamespaceKind(), ObjectMeta: namespace.ObjectMeta}
	o.ResourceVersion = ""
	if err := s.setState(ctx, o, string(state), journal); err != nil {
		return err
	}
	err = kube.Poll(ctx, func() (bool, error) {
		current, exists, err := s.client.Get(ctx, o.Kind, "", name, "")
		known, seen := s.namespaces.get("", name)
		return !exists || seen && known.ResourceVersion == current.ResourceVersion, err
	})
	if err != nil {
		return err
	}
	return s.syncPods(ctx, name, metav1.ListOptions{})
}

func (s *simulator) steerNode(ctx context.Context, name, state string, journal *Journal) error {
	node, err := s.currentNode(ctx, name)
	switch {
	case err != nil:
		return err
	case node == nil:
		return fmt.Errorf("there is no such node; the simulated ones are %s1 to %[1]s%d, and any Node with the annotation %s", nodePrefix, s.count, kubelet.NodeAnnotation)
	case !kubelet.Simulated(node):
		return fmt.Errorf("it is not simulated; give it the annotation %s=%s first", kubelet.NodeAnnotation, kubelet.NodeReady)
	}
	o := kube.Object{Kind: kube.Core(nodeKind, false), ObjectMeta: node.ObjectMeta}
	o.ResourceVersion = ""
	if err := s.setState(ctx, o, state, journal); err != nil {
		return err
	}
	return s.awaitNode(ctx, name)
}

// awaitNode returns once a node and its pods show the node's state.
func (s *simulator) awaitNode(ctx context.Context, name string) error {
	err := kube.Poll(ctx, func() (bool, error) {
		node, err := s.currentNode(ctx, name)
		if node != nil && err == nil {
			err = s.syncNode(ctx, node)
		}
		return unlessRaced(true, err)
	})
	if err != nil {
		return err
	}
	return s.syncPods(ctx, metav1.NamespaceAll, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
}

func (s *simulator) syncPods(ctx context.Context, namespace string, options metav1.ListOptions) error {
	list, err := s.client.CoreV1().Pods(namespace).List(ctx, options)
	if err != nil {
		return err
	}
	return eachPod(ctx, objectsOf(list.Items), func(o kube.Object) error {
		return s.withPod(ctx, o, func(pod *corev1.Pod) (bool, error) {
			_, err := s.syncPod(ctx, pod)
			return true, err
		})
	})
}

func objectsOf(pods []corev1.Pod) (objects []kube.Object) {
	for _, pod := range pods {
		objects = append(objects, kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta})
	}
	return objects
}

// eachPod returns the pods' errors, with one LateError for all that ran out of time.
func eachPod(ctx context.Context, pods []kube.Object, do func(kube.Object) error) error {
	var mu sync.Mutex
	var late LateError
	err := kube.ForEach(pods, func(o kube.Object) error {
		if err := do(o); err == nil || ctx.Err() == nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		late.Objects = append(late.Objects, o)
		return nil
	})
	if err == nil && len(late.Objects) > 0 {
		return late
	}
	return err
}

// withPod calls try with the current version of a pod, until try is done or the pod has gone.
func (s *simulator) withPod(ctx context.Context, o kube.Object, try func(*corev1.Pod) (done bool, err error)) error {
	return kube.Poll(ctx, func() (bool, error) {
		pod, err := s.client.CoreV1().Pods(o.Namespace).Get(ctx, o.Name, metav1.GetOptions{})
		if err != nil || pod.UID != o.UID {
			return true, client.IgnoreNotFound(err)
		}
		return unlessRaced(try(pod))
	})
}

func unlessRaced(done bool, err error) (bool, error) {
	if lostRace(err) {
		return false, nil
	}
	return done, err
}
