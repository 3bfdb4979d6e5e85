package kubelet

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/cure"
)

const (
	// NodeAnnotation marks a Node as simulated, and holds a NodeState.
	NodeAnnotation = "kcmenv/node-state"

	// InvalidAnnotation is the reason of the Warning Event for a state that cannot be read.
	InvalidAnnotation = "InvalidAnnotation"
)

// A NodeState is how a test wants a node to behave.
type NodeState string

// The node states. Only the kubelet of a ready node does anything for its pods.
const (
	NodeReady       NodeState = "Ready"
	NodeNotReady    NodeState = "NotReady"
	NodeUnreachable NodeState = "Unreachable"
)

// Simulated reports whether kcmenv simulates a node's kubelet. The node may be nil.
func Simulated(node *corev1.Node) bool {
	if node == nil {
		return false
	}
	_, annotated := node.Annotations[NodeAnnotation]
	return annotated
}

// StateOf returns the state that a simulated node's annotation asks for. If the value is
// unknown, it returns the state that the node is in, and the problem.
func StateOf(node *corev1.Node) (state NodeState, problem error) {
	text := node.Annotations[NodeAnnotation]
	if strings.TrimSpace(text) == "" {
		return NodeReady, nil
	}
	if state, found := Match(text, NodeReady, NodeNotReady, NodeUnreachable); found {
		return state, nil
	}
	problem = fmt.Errorf("%q is not a node state; use %s, %s or %s", text, NodeReady, NodeNotReady, NodeUnreachable)
	switch NodeCondition(node.Status, corev1.NodeReady).Status {
	case corev1.ConditionFalse:
		return NodeNotReady, problem
	case corev1.ConditionUnknown:
		return NodeUnreachable, problem
	default:
		return NodeReady, problem
	}
}

// NodeCondition returns one of a node's conditions, or the zero value.
func NodeCondition(status corev1.NodeStatus, kind corev1.NodeConditionType) corev1.NodeCondition {
	if i := slices.IndexFunc(status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind }); i >= 0 {
		return status.Conditions[i]
	}
	return corev1.NodeCondition{}
}

// Idle returns why no simulated kubelet acts for the named node, or nil. The node is nil
// if it does not exist.
func Idle(name string, node *corev1.Node) error {
	if node == nil {
		return fmt.Errorf("its node %q does not exist; leave nodeName to the scheduler, or add +podgc to KCM_CONTROLLERS to remove the pods of a deleted node", name)
	}
	if !Simulated(node) {
		return fmt.Errorf("its node %q is not simulated; give that Node the annotation %s=%s", name, NodeAnnotation, NodeReady)
	}
	switch state, _ := StateOf(node); state {
	case NodeNotReady:
		return fmt.Errorf("its node %q is not ready; %s", name, cure.BringBackNode)
	case NodeUnreachable:
		return fmt.Errorf("its node %q is unreachable; %s", name, cure.BringBackNode)
	default:
		return nil
	}
}
