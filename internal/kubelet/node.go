package kubelet

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/cure"
)

const (
	// NodeAnnotation marks a Node as simulated, and holds NodeReady or NodeNotReady.
	NodeAnnotation = "kcmenv/node-state"
	// NodeReady is the state of a node whose kubelet works.
	NodeReady = "Ready"
	// NodeNotReady is the state of a node whose kubelet does nothing.
	NodeNotReady = "NotReady"

	// InvalidAnnotation is the reason of the Warning Event for a state that cannot be read.
	InvalidAnnotation = "InvalidAnnotation"

	// Provisioner is the provisioner that a StorageClass must name to have its volumes simulated.
	Provisioner = "kcmenv/simulated"
)

// Simulated reports whether kcmenv simulates a node's kubelet. The node may be nil.
func Simulated(node *corev1.Node) bool {
	if node == nil {
		return false
	}
	_, annotated := node.Annotations[NodeAnnotation]
	return annotated
}

// WantsReady reports whether a simulated node's annotation asks for it to be ready. An unknown
// value counts as NodeReady, and is reported in problem.
func WantsReady(node *corev1.Node) (ready bool, problem error) {
	switch text := node.Annotations[NodeAnnotation]; strings.ToLower(strings.Join(strings.Fields(text), "")) {
	case strings.ToLower(NodeNotReady):
		return false, nil
	case strings.ToLower(NodeReady), "":
		return true, nil
	default:
		return true, fmt.Errorf("%q is not a node state; use %s or %s", text, NodeReady, NodeNotReady)
	}
}

// Idle returns why no simulated kubelet acts for the named node, or nil. The node is nil
// if it does not exist.
func Idle(name string, node *corev1.Node) error {
	if node == nil {
		return fmt.Errorf("its node %q does not exist; leave nodeName to the scheduler, or add +podgc to KCM_CONTROLLERS to remove the pods of a deleted node", name)
	} else if !Simulated(node) {
		return fmt.Errorf("its node %q is not simulated; give that Node the annotation %s=%s", name, NodeAnnotation, NodeReady)
	} else if ready, _ := WantsReady(node); !ready {
		return fmt.Errorf("its node %q is not ready; %s", name, cure.BringBackNode)
	}
	return nil
}
