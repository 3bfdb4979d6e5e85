package nodes

import (
	"context"
	"math"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// countdowns holds since when each pod has been tolerating a taint for a limited time. The zero value is empty.
type countdowns struct {
	mu    sync.Mutex
	since map[types.UID]time.Time
}

// start returns when a pod's countdown began, which is now if it had none.
func (c *countdowns) start(pod types.UID) time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since == nil {
		c.since = map[types.UID]time.Time{}
	}
	if c.since[pod].IsZero() {
		c.since[pod] = time.Now()
	}
	return c.since[pod]
}

func (c *countdowns) cancel(pod types.UID) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.since, pod)
}

// evictWhenDue does the work of the taint-eviction controller. Before Kubernetes 1.33, the real one
// finds a node's pods only beside the node-lifecycle controller, which needs heartbeats.
func (s *simulator) evictWhenDue(ctx context.Context, pod *corev1.Pod) error {
	var eviction *kubelet.Eviction
	if node, _ := s.nodes.get("", pod.Spec.NodeName); kubelet.Simulated(node) && pod.DeletionTimestamp == nil {
		eviction = kubelet.EvictionOf(pod, node)
	}
	if eviction == nil {
		s.countdowns.cancel(pod.UID)
		return nil
	}
	tolerated := time.Duration(min(eviction.Seconds, math.MaxInt32)) * time.Second // A longer time could overflow.
	if left := tolerated - time.Since(s.countdowns.start(pod.UID)); left > 0 {
		s.queue.AddAfter(taskFor(podKind, pod), left, false, nil)
		return nil
	}
	return s.evict(ctx, pod, "simulated node controller", kubelet.EvictionMessage)
}

// evictEarly evicts a pod of a lost node now, unless it has chosen a toleration of its own.
func (s *simulator) evictEarly(ctx context.Context, pod *corev1.Pod, node *corev1.Node) error {
	eviction := kubelet.EvictionOf(pod, node)
	if pod.DeletionTimestamp != nil || eviction == nil || eviction.Seconds != 0 && eviction.Seconds != kubelet.DefaultToleration {
		return nil
	}
	return s.evict(ctx, pod, "LoseNode", "its node "+node.Name+" is unreachable")
}

func (s *simulator) evict(ctx context.Context, pod *corev1.Pod, actor, reason string) error {
	marked := pod.DeepCopy()
	marked.Status = kubelet.BeforeEviction(pod, now())
	if _, err := s.client.CoreV1().Pods(pod.Namespace).UpdateStatus(ctx, marked, metav1.UpdateOptions{}); err != nil {
		return err
	}
	announced := deletions.Announce(ctx, deletions.Action{Actor: actor, Verb: deletions.Deleted, Reason: reason})
	return s.client.Delete(announced, podObject(pod), metav1.DeleteOptions{})
}
