package kubelet_test

import (
	"cmp"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func nodeWith(t *testing.T, content string) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{corev1.LabelOSStable: "linux"}}}
	kit.Must(t, yaml.UnmarshalStrict([]byte("{"+content+"}"), node))
	return node
}

func text(warning *kubelet.Warning) string {
	if warning == nil {
		return ""
	}
	return warning.Reason + ": " + warning.Message
}

func TestAdmission(t *testing.T) {
	const (
		tainted  = "spec: {taints: [{key: a, value: b, effect: NoExecute}]}"
		twoCPUs  = "status: {allocatable: {cpu: 2, pods: 2}}"
		noMemory = "status: {conditions: [{type: MemoryPressure, status: 'True'}]}"
		noDisk   = "status: {conditions: [{type: DiskPressure, status: 'True'}]}"
	)
	neighbour := podWith(t, "spec: {containers: [{name: app, ports: [{hostPort: 80, hostIP: 127.0.0.2}], resources: {requests: {cpu: 100}}}]}")
	// It has asked for a resize that was refused.
	neighbour.Status = podWith(t, "status: {containerStatuses: [{name: app, resources: {requests: {cpu: 1}}}]}").Status
	for _, test := range []struct{ pod, node, want string }{
		{"", "", ""},
		// pkg/kubelet/sysctl/allowlist.go and safe_sysctls.go.
		{"spec: {securityContext: {sysctls: [{name: net.core.somaxconn}]}}", "", `SysctlForbidden: forbidden sysctl: "net.core.somaxconn" not allowlisted`},
		{"spec: {securityContext: {sysctls: [{name: net/ipv4/tcp_rmem}]}}", "", ""},
		{"spec: {securityContext: {sysctls: [{name: net.ipv4.tcp_notsent_lowat}]}}", "", "not allowlisted"},
		{"spec: {hostNetwork: true, securityContext: {sysctls: [{name: net.ipv4.tcp_rmem}]}}", "", "not allowed with host Net enabled"},
		// pkg/kubelet/lifecycle/predicate.go.
		{"spec: {os: {name: windows}}", "", "PodOSNotSupported"},
		{"spec: {os: {name: linux}}", "", ""},
		{"metadata: {labels: {kubernetes.io/os: windows}}", "", "PodOSSelectorNodeLabelDoesNotMatch"},
		{"spec: {nodeSelector: {disk: ssd}}", "", "NodeAffinity: Predicate NodeAffinity failed"},
		{"", tainted, "TaintToleration"},
		{"spec: {tolerations: [{key: a, value: c}]}", tainted, "TaintToleration"},
		{"spec: {tolerations: [{key: a, value: b}]}", tainted, ""},
		{"", "spec: {taints: [{key: a, effect: NoSchedule}]}", ""},
		{"spec: {containers: [{ports: [{hostPort: 80}]}]}", "", "NodePorts"},
		{"spec: {containers: [{ports: [{hostPort: 80, hostIP: 127.0.0.3}]}]}", "", ""},
		{"spec: {containers: [{ports: [{hostPort: 80, protocol: UDP}]}]}", "", ""},
		{"spec: {containers: [{resources: {requests: {cpu: 1, example.com/gpu: 1}}}]}", twoCPUs, ""},
		{"spec: {containers: [{resources: {requests: {cpu: 1100m}}}]}", twoCPUs, "OutOfcpu: Node didn't have enough resource: cpu, requested: 1100, used: 1000, capacity: 2000"},
		{"", "status: {allocatable: {pods: 1}}", "OutOfpods"},
		// pkg/kubelet/eviction/eviction_manager.go, Admit.
		{"", noDisk, "Evicted: The node had condition: [DiskPressure]."},
		{"spec: {priority: 2000000000}", noDisk, ""},
		{"status: {qosClass: BestEffort}", noMemory, "Evicted"},
		{"status: {qosClass: Burstable}", noMemory, ""},
	} {
		pod, node := podWith(t, test.pod), nodeWith(t, test.node)
		refusal := cmp.Or(kubelet.Unsupported(pod, node, 34), kubelet.Misfit(pod, node, []*corev1.Pod{neighbour}))
		wantPart(t, test.pod+" on "+test.node, text(refusal), test.want)
	}
}

// pkg/controller/nodelifecycle/node_lifecycle_controller.go, doNoScheduleTaintingPass and doNoExecuteTaintingPass.
func TestTaints(t *testing.T) {
	const prefix = "node.kubernetes.io/"
	for content, want := range map[string]string{
		"spec: {unschedulable: true}":                                                                              "[" + prefix + "unschedulable:NoSchedule]",
		"status: {conditions: [{type: DiskPressure, status: 'True'}]}":                                             "[" + prefix + "disk-pressure:NoSchedule]",
		"status: {conditions: [{type: NetworkUnavailable, status: 'True'}]}":                                       "[" + prefix + "network-unavailable:NoSchedule]",
		"status: {conditions: [{type: Ready, status: 'False'}]}":                                                   "[" + prefix + "not-ready:NoExecute " + prefix + "not-ready:NoSchedule]",
		"status: {conditions: [{type: Ready, status: Unknown}]}":                                                   "[" + prefix + "unreachable:NoExecute " + prefix + "unreachable:NoSchedule]",
		"spec: {taints: [{key: own, effect: NoSchedule}, {key: " + prefix + "unschedulable, effect: NoSchedule}]}": "[own:NoSchedule]",
	} {
		var got []string
		for _, taint := range kubelet.Taints(nodeWith(t, content), metav1.Now()) {
			got = append(got, taint.ToString())
		}
		if fmt.Sprint(got) != want {
			t.Errorf("%s: got %s, want %s", content, got, want)
		}
	}
}

// pkg/controller/tainteviction/taint_eviction.go, processPodOnNode.
func TestEvictionOf(t *testing.T) {
	node := nodeWith(t, "spec: {taints: [{key: a, effect: NoExecute}, {key: b, effect: NoExecute}, {key: c, effect: NoSchedule}]}")
	for tolerations, want := range map[string]string{
		"":                                      "a after 0",
		"{key: a, operator: Exists}":            "b after 0",
		"{operator: Exists, effect: NoExecute}": "",
		"{key: b, operator: Exists, tolerationSeconds: 5}, {operator: Exists, tolerationSeconds: 9}": "b after 5",
	} {
		got := ""
		if eviction := kubelet.EvictionOf(podWith(t, "spec: {tolerations: ["+tolerations+"]}"), node); eviction != nil {
			got = fmt.Sprint(eviction.Taint.Key, " after ", eviction.Seconds)
		}
		wantPart(t, tolerations, got, want)
	}
}
