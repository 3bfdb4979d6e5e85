package nodes

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// awaited holds the wishes that wait for a pod of some name. The kubelet leaves such a pod alone until it has
// been annotated, since it would otherwise be Ready first. The zero value is empty.
type awaited struct {
	mu     sync.Mutex
	wishes []*Wish
}

func (a *awaited) add(wish *Wish) (remove func()) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.wishes = append(a.wishes, wish)
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		a.wishes = slices.DeleteFunc(a.wishes, func(other *Wish) bool { return other == wish })
	}
}

func (a *awaited) holds(pod *corev1.Pod) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return kubelet.New(pod) && slices.ContainsFunc(a.wishes, func(wish *Wish) bool {
		return wish.Target.Namespace == pod.Namespace && wish.Target.Name == pod.Name && wish.Rules.Unmatched(pod.Spec) == nil
	})
}

// steerPod sets the state of the pod with a name, once there is one that is not on its way out.
func (s *simulator) steerPod(ctx context.Context, wish Wish, journal *Journal) error {
	release := s.awaited.add(&wish)
	pod, err := s.annotateOnArrival(ctx, wish, journal)
	release()
	s.enqueue(podKind, &wish.Target)
	if err != nil {
		return err
	}
	return eachPod(ctx, []kube.Object{podObject(pod)}, func(o kube.Object) error { return s.awaitState(ctx, o, wish.Rules) })
}

func (s *simulator) annotateOnArrival(ctx context.Context, wish Wish, journal *Journal) (pod *corev1.Pod, err error) {
	var unmatched error
	err = kube.Poll(ctx, func() (bool, error) {
		pod, err = s.client.CoreV1().Pods(wish.Target.Namespace).Get(ctx, wish.Target.Name, metav1.GetOptions{})
		if err != nil {
			return false, client.IgnoreNotFound(err)
		}
		unmatched = wish.Rules.Unmatched(pod.Spec)
		if s.forReplacement(pod, wish.Rules) {
			return false, nil
		}
		return unlessRaced(true, s.annotatePod(ctx, pod, wish.Rules, journal))
	})
	switch {
	case err == nil || ctx.Err() == nil:
		return pod, err
	case unmatched != nil:
		return nil, fmt.Errorf("it has not been replaced, and %w (%w)", unmatched, ctx.Err())
	default:
		return nil, LateError{Objects: []kube.Object{wish.Target}}
	}
}

// forReplacement reports whether rules are for the next pod of a name, and not for this one.
func (s *simulator) forReplacement(pod *corev1.Pod, rules kubelet.Rules) bool {
	owner := metav1.GetControllerOf(pod)
	renamed := owner != nil && slices.Contains([]string{"apps/v1 ReplicaSet", "apps/v1 DaemonSet", "batch/v1 Job", "v1 ReplicationController"}, owner.APIVersion+" "+owner.Kind)
	// The deletion of a manual pod goes on only once it is made Ready.
	released := rules[0].State == kubelet.Ready && s.mirroredWish(pod).Manual(pod)
	outdated := owner != nil && rules[0].Image != "" && rules.Unmatched(pod.Spec) != nil
	return !renamed && (outdated || pod.DeletionTimestamp != nil && !released)
}

// steerWorkload sets the state of the live pods that an object owns.
func (s *simulator) steerWorkload(ctx context.Context, wish Wish, journal *Journal) error {
	// Repeat until some pod has been annotated, because a workload's controller may delete any or
	// all of its pods meanwhile.
	for steered := new(atomic.Bool); !steered.Load(); {
		pods, err := s.podsOf(ctx, wish.Target, wish.Rules)
		if err != nil {
			return err
		}
		err = eachPod(ctx, pods, func(o kube.Object) error {
			annotated := false
			err := s.withPod(ctx, o, func(pod *corev1.Pod) (_ bool, err error) {
				if kubelet.Live(pod) {
					err = s.annotatePod(ctx, pod, wish.Rules, journal)
					annotated = err == nil
				}
				return true, err
			})
			if !annotated {
				return err
			}
			steered.Store(true)
			return s.awaitState(ctx, o, wish.Rules)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *simulator) annotatePod(ctx context.Context, pod *corev1.Pod, rules kubelet.Rules, journal *Journal) error {
	if err := cmp.Or(rules.Unreachable(pod), rules.Overruled(pod, s.states.of(pod).pods)); err != nil {
		return err
	}
	if err := s.awaitKubelet(ctx, pod); err != nil && !(kubelet.Wish{Own: rules}).Manual(pod) {
		return err
	}
	return s.addRules(ctx, podObject(pod), rules, journal)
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

// awaitState waits until a pod shows the rules that were set on it. It runs the kubelet's step
// itself, and so knows that the status has been written.
func (s *simulator) awaitState(ctx context.Context, o kube.Object, rules kubelet.Rules) error {
	return s.withPod(ctx, o, func(pod *corev1.Pod) (bool, error) {
		manual := s.mirroredWish(pod).Manual(pod)
		if manual || pod.Spec.NodeName == "" {
			return manual, nil
		}
		if err := s.awaitKubelet(ctx, pod); err != nil {
			return false, err
		}
		pod, err := s.syncPod(ctx, pod)
		if err != nil || kubelet.New(pod) {
			return false, err
		}
		wish := s.mirroredWish(pod)
		shown := !slices.ContainsFunc(rules, func(rule kubelet.Rule) bool { return !wish.Shown(pod, rule) })
		switch {
		case shown || pod.DeletionTimestamp != nil:
			return true, nil
		case kubelet.Finished(pod):
			return true, rules.Unreachable(pod)
		default:
			return false, nil
		}
	})
}
