package kubelet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/component-helpers/node/util/sysctl"
	resources "k8s.io/component-helpers/resource"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"
)

// criticalPriority is the lowest priority with which a pod is admitted to a node under pressure.
const criticalPriority = 2_000_000_000

// safeSysctls are those that a kubelet allows by default, each with the minor version that added it.
var safeSysctls = map[string]uint{
	"kernel.shm_rmid_forced": 0, "net.ipv4.ip_local_port_range": 0, "net.ipv4.tcp_syncookies": 0, "net.ipv4.ping_group_range": 0,
	"net.ipv4.ip_unprivileged_port_start": 0, "net.ipv4.ip_local_reserved_ports": 0, "net.ipv4.tcp_keepalive_time": 0,
	"net.ipv4.tcp_fin_timeout": 0, "net.ipv4.tcp_keepalive_intvl": 0, "net.ipv4.tcp_keepalive_probes": 0,
	"net.ipv4.tcp_rmem": 32, "net.ipv4.tcp_wmem": 32, "net.ipv4.tcp_slow_start_after_idle": 37, "net.ipv4.tcp_notsent_lowat": 37,
}

// Scheduled reports whether kube-scheduler has bound a new pod, and so has checked that it fits its node.
// Once a kubelet has written its status, every pod looks so.
func Scheduled(pod *corev1.Pod) bool {
	return pod.Spec.SchedulerName == corev1.DefaultSchedulerName && Condition(pod.Status, corev1.PodScheduled).Status == corev1.ConditionTrue
}

// Unsupported returns why a kubelet of a minor version rejects a pod that kube-scheduler would give it, or nil.
func Unsupported(pod *corev1.Pod, node *corev1.Node, minor uint) *Warning {
	for _, setting := range ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}).Sysctls {
		namespace, name, _ := sysctl.GetNamespace(setting.Name)
		since, safe := safeSysctls[name]
		switch {
		case !safe || minor < since:
			return &Warning{"SysctlForbidden", fmt.Sprintf("forbidden sysctl: %q not allowlisted", name)}
		case namespace == sysctl.NetNamespace && pod.Spec.HostNetwork, namespace == sysctl.IPCNamespace && pod.Spec.HostIPC:
			return &Warning{"SysctlForbidden", fmt.Sprintf("forbidden sysctl: %q not allowed with host %s enabled", name, namespace)}
		}
	}
	system := node.Labels[corev1.LabelOSStable]
	if label, has := pod.Labels[corev1.LabelOSStable]; has && label != system {
		return &Warning{"PodOSSelectorNodeLabelDoesNotMatch", "Failed to admit pod as the `kubernetes.io/os` label doesn't match node label"}
	}
	if pod.Spec.OS != nil && string(pod.Spec.OS.Name) != system {
		return &Warning{"PodOSNotSupported", "Failed to admit pod as the OS field doesn't match node OS"}
	}
	return nil
}

// Misfit returns why a kubelet rejects a pod that kube-scheduler would not have given it, or nil.
// admitted are the node's other pods.
func Misfit(pod *corev1.Pod, node *corev1.Node, admitted []*corev1.Pod) *Warning {
	if refusal := cmp.Or(underPressure(pod, node), outOfRoom(pod, node, admitted)); refusal != nil {
		return refusal
	}
	matches, _ := nodeaffinity.GetRequiredNodeAffinity(pod).Match(node) // A term that is invalid matches nothing.
	untolerated := slices.ContainsFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
		return taint.Effect == corev1.TaintEffectNoExecute && tolerationOf(pod, taint) == nil
	})
	switch {
	case !matches:
		return failedPredicate("NodeAffinity", "node(s) didn't match Pod's node affinity/selector")
	case slices.ContainsFunc(admitted, func(other *corev1.Pod) bool { return sharePort(pod, other) }):
		return failedPredicate("NodePorts", "node(s) didn't have free ports for the requested pod ports")
	case untolerated:
		return failedPredicate("TaintToleration", "node(s) had taints that the pod didn't tolerate")
	default:
		return nil
	}
}

func failedPredicate(name, cause string) *Warning {
	return &Warning{name, fmt.Sprintf("Predicate %s failed: %s", name, cause)}
}

func underPressure(pod *corev1.Pod, node *corev1.Node) *Warning {
	var pressures []corev1.NodeConditionType
	for _, condition := range node.Status.Conditions {
		if strings.HasSuffix(string(condition.Type), "Pressure") && conditionTaints[condition.Type] != "" && condition.Status == corev1.ConditionTrue {
			pressures = append(pressures, condition.Type)
		}
	}
	copes := pod.Status.QOSClass != corev1.PodQOSBestEffort ||
		tolerationOf(pod, corev1.Taint{Key: corev1.TaintNodeMemoryPressure, Effect: corev1.TaintEffectNoSchedule}) != nil
	onlyMemory := slices.Equal(pressures, []corev1.NodeConditionType{corev1.NodeMemoryPressure})
	if len(pressures) == 0 || onlyMemory && copes || ptr.Deref(pod.Spec.Priority, 0) >= criticalPriority {
		return nil
	}
	return &Warning{"Evicted", fmt.Sprintf("The node had condition: %v. ", pressures)}
}

// Requests returns all that a pod asks of a node, including its place among the node's pods.
func Requests(pod *corev1.Pod) corev1.ResourceList {
	requests := resources.PodRequests(pod, resources.PodResourcesOptions{})
	requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return requests
}

// allocated is like Requests, but leaves out a resize that has not been granted.
func allocated(pod *corev1.Pod) corev1.ResourceList {
	granted := corev1.Pod{Spec: pod.Spec}
	granted.Spec.InitContainers, granted.Spec.Containers = nil, nil
	s := newStep(pod, Inputs{ResizeRefusal: &Warning{}})
	for _, c := range s.inits {
		granted.Spec.InitContainers = append(granted.Spec.InitContainers, c.spec)
	}
	for _, c := range s.apps {
		granted.Spec.Containers = append(granted.Spec.Containers, c.spec)
	}
	return Requests(&granted)
}

// outOfRoom passes over a resource that the node does not list, as a kubelet does for extended resources.
func outOfRoom(pod *corev1.Pod, node *corev1.Node, admitted []*corev1.Pod) *Warning {
	used := map[corev1.ResourceName]int64{}
	for _, other := range admitted {
		for name, amount := range allocated(other) {
			used[name] += units(name, amount)
		}
	}
	requests := Requests(pod)
	for _, name := range slices.Sorted(maps.Keys(requests)) {
		allocatable, listed := node.Status.Allocatable[name]
		requested, capacity := units(name, requests[name]), units(name, allocatable)
		if listed && requested > 0 && requested > capacity-used[name] {
			const format = "Node didn't have enough resource: %s, requested: %d, used: %d, capacity: %d"
			return &Warning{"OutOf" + string(name), fmt.Sprintf(format, name, requested, used[name], capacity)}
		}
	}
	return nil
}

func units(name corev1.ResourceName, amount resource.Quantity) int64 {
	if name == corev1.ResourceCPU {
		return amount.MilliValue()
	}
	return amount.Value()
}

func sharePort(a, b *corev1.Pod) bool {
	everywhere := func(port corev1.ContainerPort) bool { return cmp.Or(port.HostIP, "0.0.0.0") == "0.0.0.0" }
	return slices.ContainsFunc(hostPorts(a), func(x corev1.ContainerPort) bool {
		return slices.ContainsFunc(hostPorts(b), func(y corev1.ContainerPort) bool {
			return x.HostPort == y.HostPort && x.Protocol == y.Protocol && (x.HostIP == y.HostIP || everywhere(x) || everywhere(y))
		})
	})
}

func hostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for _, c := range only(newStep(pod, Inputs{}).all, func(c *container) bool { return c.role != initRole }) {
		ports = append(ports, c.spec.Ports...)
	}
	return slices.DeleteFunc(ports, func(port corev1.ContainerPort) bool { return port.HostPort == 0 })
}

// Resizing reports whether a live pod's containers have other resources than its spec asks for.
func Resizing(pod *corev1.Pod) bool {
	return Live(pod) && slices.ContainsFunc(newStep(pod, Inputs{}).all, func(c *container) bool {
		return !c.ended() && (c.resized(corev1.ResourceCPU) || c.resized(corev1.ResourceMemory))
	})
}

// RefuseResize returns why a pod cannot have the resources in its spec, or nil. admitted are the node's other pods.
func RefuseResize(pod *corev1.Pod, node *corev1.Node, admitted []*corev1.Pod) *Warning {
	requests := Requests(pod)
	for _, name := range []corev1.ResourceName{corev1.ResourceMemory, corev1.ResourceCPU} {
		requested, capacity := units(name, requests[name]), units(name, node.Status.Allocatable[name])
		if requested > capacity {
			return &Warning{corev1.PodReasonInfeasible, fmt.Sprintf("Node didn't have enough capacity: %s, requested: %d, capacity: %d", name, requested, capacity)}
		}
	}
	if refusal := outOfRoom(pod, node, admitted); refusal != nil {
		return &Warning{corev1.PodReasonDeferred, refusal.Message}
	}
	return nil
}
