package nodes

import (
	"context"
	"fmt"
	"sync"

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
	// Target is a pod, a workload or a namespace for Rules, and a node for a NodeState.
	Target    kube.Object
	Rules     kubelet.Rules
	NodeState kubelet.NodeState
	// Evict spares a node's pods the wait of their default toleration.
	Evict bool
}

// NodeWish returns the Wish that a node be in a state.
func NodeWish(name string, state kubelet.NodeState) Wish {
	return Wish{Target: kube.Named(kube.Core(nodeKind, false), "", name), NodeState: state}
}

func (s *simulator) Steer(ctx context.Context, wish Wish, journal *Journal) error {
	switch {
	case wish.NodeState != "":
		return s.steerNode(ctx, wish, journal)
	case wish.Target.Kind.Is("namespaces"):
		return s.steerNamespace(ctx, wish, journal)
	case wish.Target.IsPod():
		return s.steerPod(ctx, wish, journal)
	default:
		return s.steerWorkload(ctx, wish, journal)
	}
}

func (s *simulator) steerNamespace(ctx context.Context, wish Wish, journal *Journal) error {
	name := wish.Target.Name
	err := kube.Poll(ctx, func() (bool, error) {
		namespace, err := s.client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		return unlessRaced(true, s.addRules(ctx, kube.Object{Kind: kube.NamespaceKind(), ObjectMeta: namespace.ObjectMeta}, wish.Rules, journal))
	})
	if err != nil {
		return err
	}
	err = kube.Poll(ctx, func() (bool, error) {
		current, exists, err := s.client.Get(ctx, kube.NamespaceKind(), "", name, "")
		known, seen := s.namespaces.get("", name)
		return !exists || seen && known.ResourceVersion == current.ResourceVersion, err
	})
	if err != nil {
		return err
	}
	return s.syncPods(ctx, name, metav1.ListOptions{})
}

// addRules fails with a conflict if the object has changed since it was read.
func (s *simulator) addRules(ctx context.Context, o kube.Object, rules kubelet.Rules, journal *Journal) error {
	return s.setState(ctx, o, s.states.of(&o).pods.With(rules...).String(), journal)
}

func (s *simulator) syncPods(ctx context.Context, namespace string, options metav1.ListOptions) error {
	return s.withPods(ctx, namespace, options, func(pod *corev1.Pod) error {
		_, err := s.syncPod(ctx, pod)
		return err
	})
}

// withPods calls do with the current version of each pod in a list, until it has won the race for that pod.
func (s *simulator) withPods(ctx context.Context, namespace string, options metav1.ListOptions, do func(*corev1.Pod) error) error {
	list, err := s.client.CoreV1().Pods(namespace).List(ctx, options)
	if err != nil {
		return err
	}
	return eachPod(ctx, objectsOf(list.Items), func(o kube.Object) error {
		return s.withPod(ctx, o, func(pod *corev1.Pod) (bool, error) { return true, do(pod) })
	})
}

func objectsOf(pods []corev1.Pod) (objects []kube.Object) {
	for _, pod := range pods {
		objects = append(objects, podObject(&pod))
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
