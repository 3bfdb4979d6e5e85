package nodes

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

func (s *simulator) steerNode(ctx context.Context, wish Wish, journal *Journal) error {
	name := wish.Target.Name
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
	if err := s.setState(ctx, o, string(wish.NodeState), journal); err != nil {
		return err
	}
	if err := s.awaitNode(ctx, name); err != nil || !wish.Evict {
		return err
	}
	node, err = s.currentNode(ctx, name)
	if node == nil {
		return err
	}
	return s.withPods(ctx, metav1.NamespaceAll, onNode(name), func(pod *corev1.Pod) error { return s.evictEarly(ctx, pod, node) })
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
	return s.syncPods(ctx, metav1.NamespaceAll, onNode(name))
}
