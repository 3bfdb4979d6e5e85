package nodes

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// The platform is the same on every machine, so that a test's result is too.
	operatingSystem = "linux"
	architecture    = "amd64"

	// noPort is an invalid kubelet port. It keeps the API server from dialling a node to which a
	// test has given an address.
	noPort = math.MaxUint16 + 1

	// loanPause is how often a new node looks whether the loans that it replaces have ended.
	loanPause = 10 * time.Millisecond
)

// The scheduler multiplies a capacity by 100 to score a node, so these must stay well below
// the limit of an int64.
func plenty() resource.Quantity        { return resource.MustParse("1M") }
func plentyOfBytes() resource.Quantity { return resource.MustParse("1Pi") }

func capacity() corev1.ResourceList {
	return corev1.ResourceList{
		corev1.ResourceCPU: plenty(), corev1.ResourcePods: plenty(),
		corev1.ResourceMemory: plentyOfBytes(), corev1.ResourceEphemeralStorage: plentyOfBytes(),
	}
}

// syncNode does what a node's kubelet and the node-lifecycle controller would.
func (s *simulator) syncNode(ctx context.Context, node *corev1.Node) error {
	if !kubelet.Simulated(node) {
		return nil
	}
	state, problem := kubelet.StateOf(node)
	if problem != nil {
		s.warnOfAnnotation(ctx, nodeKind, node, kubelet.NodeAnnotation, problem)
	}
	// A new node is ready only once its resources are what limits the pods that ask for them.
	if !setUp(node) && s.outbid(node) {
		s.queue.AddAfter(taskFor(nodeKind, node), loanPause, false, nil)
		return nil
	}
	if err := s.declareFeatures(ctx, node.Name); err != nil {
		return err
	}
	wanted := node.DeepCopy()
	wanted.Labels = nodeLabels(node)
	wanted.Status = s.nodeStatus(wanted, state)
	wanted.Spec.Taints = kubelet.Taints(wanted, now())

	// Write the taints before the status. A test that sees the node ready can then schedule pods on
	// it, and one that sees it not ready cannot.
	next := wanted.DeepCopy()
	next.Status = node.Status
	tainted, err := s.patchNode(ctx, node, next)
	if err != nil {
		return err
	}
	next = tainted.DeepCopy()
	next.Status = wanted.Status
	_, err = s.patchNode(ctx, tainted, next, "status")
	return err
}

// setUp reports whether a node has got its labels and its status, by which its pods are judged.
func setUp(node *corev1.Node) bool {
	return node.Labels[corev1.LabelOSStable] != "" && kubelet.NodeCondition(node.Status, corev1.NodeReady).Type != ""
}

// patchNode writes the difference between two versions of a node, unless the node has changed since
// the first. An update would drop the fields that are newer than kcmenv's types.
func (s *simulator) patchNode(ctx context.Context, node, next *corev1.Node, subresource ...string) (*corev1.Node, error) {
	if equality.Semantic.DeepEqual(node, next) {
		return node, nil
	}
	patch, err := client.MergeFromWithOptions(node, client.MergeFromWithOptimisticLock{}).Data(next)
	if err != nil {
		return nil, err
	}
	return s.client.CoreV1().Nodes().Patch(ctx, node.Name, types.MergePatchType, patch, metav1.PatchOptions{}, subresource...)
}

// declareFeatures lists a node's features, unless it has a list. The scheduler and the admission of resizes go by that.
func (s *simulator) declareFeatures(ctx context.Context, name string) error {
	if len(s.features) == 0 {
		return nil
	}
	nodes := s.client.Whole(kube.Named(kube.Core(nodeKind, false), "", name))
	node, err := nodes.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	if _, has, _ := unstructured.NestedStringSlice(node.Object, "status", "declaredFeatures"); has {
		return nil
	}
	_, err = nodes.Patch(ctx, name, types.MergePatchType, s.featuresPatch(), metav1.PatchOptions{}, "status")
	return err
}

func (s *simulator) featuresPatch() []byte {
	patch, _ := json.Marshal(map[string]map[string][]string{"status": {"declaredFeatures": s.features}}) // Strings always encode.
	return patch
}

func nodeLabels(node *corev1.Node) map[string]string {
	usual := map[string]string{corev1.LabelOSStable: operatingSystem, corev1.LabelArchStable: architecture}
	if len(validation.IsValidLabelValue(node.Name)) == 0 {
		usual[corev1.LabelHostname] = node.Name
	}
	all := labels.Merge(usual, node.Labels)
	for _, name := range []string{corev1.LabelOSStable, corev1.LabelArchStable} {
		all["beta."+name] = all[name]
	}
	return all
}

// nodeStatus returns a node's status, with defaults for what the test has left out. It adds no
// address, because the API server would dial that address for logs and exec.
func (s *simulator) nodeStatus(node *corev1.Node, state kubelet.NodeState) corev1.NodeStatus {
	status := *node.Status.DeepCopy()
	status.Capacity = withDefaults(status.Capacity, withDefaults(status.Allocatable, capacity()))
	status.Allocatable = withDefaults(status.Allocatable, status.Capacity)
	status.DaemonEndpoints.KubeletEndpoint.Port = cmp.Or(status.DaemonEndpoints.KubeletEndpoint.Port, noPort)
	info := &status.NodeInfo
	info.OperatingSystem, info.Architecture = cmp.Or(info.OperatingSystem, node.Labels[corev1.LabelOSStable]), cmp.Or(info.Architecture, node.Labels[corev1.LabelArchStable])
	info.KubeletVersion, info.ContainerRuntimeVersion = cmp.Or(info.KubeletVersion, s.version), cmp.Or(info.ContainerRuntimeVersion, "simulated://1.0.0")

	for _, wanted := range nodeConditions(state) {
		wanted.LastHeartbeatTime, wanted.LastTransitionTime = now(), now()
		i := slices.IndexFunc(status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == wanted.Type })
		if i < 0 {
			status.Conditions = append(status.Conditions, wanted)
			continue
		}
		// A pressure that the test has written stays, for as long as the node answers.
		has := status.Conditions[i].Status
		if has != wanted.Status && (wanted.Type == corev1.NodeReady || has == corev1.ConditionUnknown || wanted.Status == corev1.ConditionUnknown) {
			status.Conditions[i] = wanted
		}
	}
	return status
}

func nodeConditions(state kubelet.NodeState) []corev1.NodeCondition {
	readiness := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "kubelet is posting ready status"}
	if state == kubelet.NodeNotReady {
		readiness.Status, readiness.Reason, readiness.Message = corev1.ConditionFalse, "KubeletNotReady", "the annotation "+kubelet.NodeAnnotation+" says so"
	}
	conditions := []corev1.NodeCondition{
		{Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientMemory"},
		{Type: corev1.NodeDiskPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasNoDiskPressure"},
		{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientPID"},
		readiness,
	}
	if state == kubelet.NodeUnreachable {
		for i, c := range conditions {
			conditions[i] = corev1.NodeCondition{Type: c.Type, Status: corev1.ConditionUnknown, Reason: "NodeStatusUnknown", Message: "Kubelet stopped posting node status."}
		}
	}
	return conditions
}

func withDefaults(given, defaults corev1.ResourceList) corev1.ResourceList {
	merged := corev1.ResourceList{}
	maps.Copy(merged, defaults)
	maps.Copy(merged, given)
	return merged
}
