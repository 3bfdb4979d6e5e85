package nodes

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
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

// SetPodState sets the state of a pod, of a workload's live pods, or of a namespace's pods.
func (s *Simulator) SetPodState(ctx context.Context, target kube.Object, state kubelet.State) error {
	if target.Kind.Is("namespaces") {
		return s.steerNamespace(ctx, target, state)
	}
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
					err = s.annotatePod(ctx, pod, state)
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

func (s *Simulator) annotatePod(ctx context.Context, pod *corev1.Pod, state kubelet.State) error {
	if err := kubelet.Reachable(pod, state); err != nil {
		return err
	}
	if err := s.awaitKubelet(ctx, pod); err != nil && state != kubelet.Manual {
		return err
	}
	// The resource version makes the patch fail if the pod has changed since the checks above.
	return s.annotate(ctx, kube.PodKind(), pod, pod.ResourceVersion, kubelet.StateAnnotation, (*string)(&state))
}

// awaitKubelet returns an error if the pod is bound to a node whose kubelet would not act for it.
// Otherwise it waits until the mirror has the current state of that node.
func (s *Simulator) awaitKubelet(ctx context.Context, pod *corev1.Pod) error {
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
func (s *Simulator) currentNode(ctx context.Context, name string) (node *corev1.Node, _ error) {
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
func (s *Simulator) obeys(ctx context.Context, pod *corev1.Pod, state kubelet.State) (bool, error) {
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

func (s *Simulator) steerNamespace(ctx context.Context, target kube.Object, state kubelet.State) error {
	if err := s.annotate(ctx, target.Kind, &target.ObjectMeta, "", kubelet.StateAnnotation, (*string)(&state)); err != nil {
		return err
	}
	err := kube.Poll(ctx, func() (bool, error) {
		current, exists, err := s.client.Get(ctx, target.Kind, "", target.Name, "")
		known, seen := s.namespaces.get("", target.Name)
		return !exists || seen && known.ResourceVersion == current.ResourceVersion, err
	})
	if err != nil {
		return err
	}
	return s.syncPods(ctx, target.Name, metav1.ListOptions{})
}

// SetNodeReady changes a simulated node's state, and returns once the node and its pods show it.
func (s *Simulator) SetNodeReady(ctx context.Context, name string, ready bool) error {
	node, err := s.currentNode(ctx, name)
	switch {
	case err != nil:
		return err
	case node == nil:
		return fmt.Errorf("there is no such node; the simulated ones are %s1 to %[1]s%d, and any Node with the annotation %s", nodePrefix, s.count, kubelet.NodeAnnotation)
	case !kubelet.Simulated(node):
		return fmt.Errorf("it is not simulated; give it the annotation %s=%s first", kubelet.NodeAnnotation, kubelet.NodeReady)
	}
	state := kubelet.NodeNotReady
	if ready {
		state = kubelet.NodeReady
	}
	if err := s.annotate(ctx, kube.Core(nodeKind, false), node, "", kubelet.NodeAnnotation, &state); err != nil {
		return err
	}
	err = kube.Poll(ctx, func() (bool, error) {
		node, err := s.currentNode(ctx, name)
		if err == nil {
			err = s.syncNode(ctx, node)
		}
		return unlessRaced(true, err)
	})
	if err != nil {
		return err
	}
	return s.syncPods(ctx, metav1.NamespaceAll, metav1.ListOptions{FieldSelector: "spec.nodeName=" + name})
}

func (s *Simulator) syncPods(ctx context.Context, namespace string, options metav1.ListOptions) error {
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
func (s *Simulator) withPod(ctx context.Context, o kube.Object, try func(*corev1.Pod) (done bool, err error)) error {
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

// annotate sets an annotation, or removes it if value is nil. If resourceVersion is not empty,
// annotate fails unless the object is at that version.
func (s *Simulator) annotate(ctx context.Context, kind kube.Kind, object metav1.Object, resourceVersion, name string, value *string) error {
	var patch struct {
		Metadata struct {
			ResourceVersion string             `json:"resourceVersion,omitempty"`
			Annotations     map[string]*string `json:"annotations"`
		} `json:"metadata"`
	}
	patch.Metadata.ResourceVersion, patch.Metadata.Annotations = resourceVersion, map[string]*string{name: value}
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	_, err = s.client.Metadata.Resource(kind.GroupVersionResource).Namespace(object.GetNamespace()).Patch(ctx, object.GetName(), types.MergePatchType, body, metav1.PatchOptions{})
	return err
}
