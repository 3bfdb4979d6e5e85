package nodes

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// The platform is the same on every machine, so that a test's result is too.
	operatingSystem = "linux"
	architecture    = "amd64"

	// noPort is an invalid kubelet port. It keeps the API server from dialling a node to which a
	// test has given an address.
	noPort = math.MaxUint16 + 1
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
func (s *simulator) syncNode(ctx context.Context, node *corev1.Node) (err error) {
	if !kubelet.Simulated(node) {
		return nil
	}
	ready, problem := kubelet.WantsReady(node)
	if problem != nil {
		s.warnOfAnnotation(ctx, nodeKind, node, kubelet.NodeAnnotation, problem)
	}
	// Write the taints before the status. A test that sees the node ready can then schedule pods on
	// it, and one that sees it not ready cannot.
	next := node.DeepCopy()
	next.Labels, next.Spec.Taints = nodeLabels(node), taints(node, ready)
	if !equality.Semantic.DeepEqual(next, node) {
		if next, err = s.client.CoreV1().Nodes().Update(ctx, next, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	if status := s.nodeStatus(next, ready); !equality.Semantic.DeepEqual(status, next.Status) {
		next.Status = status
		_, err = s.client.CoreV1().Nodes().UpdateStatus(ctx, next, metav1.UpdateOptions{})
	}
	return err
}

func nodeLabels(node *corev1.Node) map[string]string {
	usual := map[string]string{corev1.LabelOSStable: operatingSystem, corev1.LabelArchStable: architecture}
	if len(validation.IsValidLabelValue(node.Name)) == 0 {
		usual[corev1.LabelHostname] = node.Name
	}
	return labels.Merge(usual, node.Labels)
}

func taints(node *corev1.Node, ready bool) []corev1.Taint {
	all := slices.Clone(node.Spec.Taints)
	if ready {
		return slices.DeleteFunc(all, func(taint corev1.Taint) bool { return taint.Key == corev1.TaintNodeNotReady })
	}
	added := now()
	for _, taint := range []corev1.Taint{
		{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoSchedule},
		{Key: corev1.TaintNodeNotReady, Effect: corev1.TaintEffectNoExecute, TimeAdded: &added},
	} {
		if !slices.ContainsFunc(all, func(other corev1.Taint) bool { return taint.MatchTaint(&other) }) {
			all = append(all, taint)
		}
	}
	return all
}

// nodeStatus returns a node's status, with defaults for what the test has left out. It adds no
// address, because the API server would dial that address for logs and exec.
func (s *simulator) nodeStatus(node *corev1.Node, ready bool) corev1.NodeStatus {
	status := *node.Status.DeepCopy()
	status.Capacity = withDefaults(status.Capacity, withDefaults(status.Allocatable, capacity()))
	status.Allocatable = withDefaults(status.Allocatable, status.Capacity)
	status.DaemonEndpoints.KubeletEndpoint.Port = cmp.Or(status.DaemonEndpoints.KubeletEndpoint.Port, noPort)
	info := &status.NodeInfo
	info.OperatingSystem, info.Architecture = cmp.Or(info.OperatingSystem, node.Labels[corev1.LabelOSStable]), cmp.Or(info.Architecture, node.Labels[corev1.LabelArchStable])
	info.KubeletVersion, info.ContainerRuntimeVersion = cmp.Or(info.KubeletVersion, s.version), cmp.Or(info.ContainerRuntimeVersion, "simulated://1.0.0")

	readiness := corev1.NodeCondition{Type: corev1.NodeReady, Status: corev1.ConditionTrue, Reason: "KubeletReady", Message: "kubelet is posting ready status"}
	if !ready {
		readiness.Status, readiness.Reason, readiness.Message = corev1.ConditionFalse, "KubeletNotReady", "the annotation "+kubelet.NodeAnnotation+" says so"
	}
	for _, wanted := range []corev1.NodeCondition{
		{Type: corev1.NodeMemoryPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientMemory"},
		{Type: corev1.NodeDiskPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasNoDiskPressure"},
		{Type: corev1.NodePIDPressure, Status: corev1.ConditionFalse, Reason: "KubeletHasSufficientPID"},
		readiness,
	} {
		wanted.LastHeartbeatTime, wanted.LastTransitionTime = now(), now()
		if i := slices.IndexFunc(status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == wanted.Type }); i < 0 {
			status.Conditions = append(status.Conditions, wanted)
		} else if wanted.Type == corev1.NodeReady && status.Conditions[i].Status != wanted.Status {
			status.Conditions[i] = wanted
		}
	}
	return status
}

func withDefaults(given, defaults corev1.ResourceList) corev1.ResourceList {
	merged := corev1.ResourceList{}
	maps.Copy(merged, defaults)
	maps.Copy(merged, given)
	return merged
}

// makeRoom gives the nodes that Start registered any extended resource or huge pages that a pod
// requests, such as a GPU, unless the test has given that resource to some node itself. This
// happens on demand because the names of such resources cannot be known beforehand.
func (s *simulator) makeRoom(ctx context.Context, pod *corev1.Pod) error {
	lacking := corev1.ResourceList{}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for name := range c.Resources.Requests {
			if strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix) {
				lacking[name] = plentyOfBytes()
			} else if strings.Contains(string(name), "/") {
				lacking[name] = plenty()
			}
		}
	}
	if len(lacking) == 0 {
		return nil
	}
	// Ask the API server, because the mirror may still lack a node that the test made for this pod.
	list, err := s.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, node := range list.Items {
		for name, amount := range withDefaults(node.Status.Allocatable, node.Status.Capacity) {
			if !amount.Equal(lacking[name]) {
				delete(lacking, name)
			}
		}
	}
	for _, node := range list.Items {
		if grown := withDefaults(node.Status.Capacity, lacking); s.registered(node.Name) && len(grown) > len(node.Status.Capacity) {
			node.Status.Capacity, node.Status.Allocatable = grown, withDefaults(node.Status.Allocatable, lacking)
			if _, err := s.client.CoreV1().Nodes().UpdateStatus(ctx, &node, metav1.UpdateOptions{}); err != nil {
				return err
			}
		}
	}
	return nil
}
