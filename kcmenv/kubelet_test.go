package kcmenv_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// Paths in the comments of these tests are those of Kubernetes' source.

func realMinor(t *testing.T) uint { return version.MustParse(kit.RealVersion(t)).Minor() }

func strategic(patch string) client.Patch {
	return client.RawPatch(types.StrategicMergePatchType, []byte(patch))
}

// ownNode returns a simulated node that only the pods from bound get onto.
func ownNode(name string) *corev1.Node {
	n := node(name)
	n.Annotations = map[string]string{"kcmenv/node-state": "Ready"}
	n.Spec.Taints = []corev1.Taint{{Key: "own", Effect: corev1.TaintEffectNoSchedule}}
	return n
}

func bound(pod *corev1.Pod, node string) *corev1.Pod {
	pod.Spec.NodeName = node
	return pod
}

// pkg/kubelet/images/image_manager.go, EnsureImageExists.
func TestAnImageThatDoesNotParseNeverStarts(t *testing.T) {
	env, c, ns := nodes.use(t)
	for i, image := range []string{"/app:1.0", "postgres:"} {
		pod := kit.Pod(ns, fmt.Sprint("bad-", i))
		pod.Spec.Containers[0].Image = image
		awaitUnready(t, env, c.Add(pod), "InvalidImageName", "invalid reference format")
		c.AwaitWarning(pod, "InspectFailed", image)
		kit.Must(t, c.Patch(t.Context(), pod, strategic(`{"spec":{"containers":[{"name":"app","image":"postgres"}]}}`)))
		kit.Must(t, env.WaitForReady(t.Context(), pod))
		status := current(t, c, pod).Status.ContainerStatuses[0]
		if status.Image != "docker.io/library/postgres:latest" || !strings.HasPrefix(status.ImageID, "docker.io/library/postgres@sha256:") {
			t.Errorf("got the image %q, with the id %q", status.Image, status.ImageID)
		}
	}
}

// plugin/pkg/admission/serviceaccount/admission.go, and pkg/volume/projected/projected.go.
func TestAPodNeedsItsServiceAccount(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "web")
	pod.Spec.ServiceAccountName, pod.Spec.AutomountServiceAccountToken = "web", ptr.To(false)
	awaitUnready(t, env, c.Add(pod), `serviceaccounts "web" not found`)
	c.AwaitWarning(pod, "FailedMount", "failed to fetch token")
	c.Add(&corev1.ServiceAccount{ObjectMeta: kit.Meta(ns, "web")})
	kit.Must(t, env.WaitForReady(t.Context(), pod))
}

// pkg/kubelet/util/manager/watch_based_manager.go looks a name up by a field selector, and so finds nothing.
func TestANameThatNoObjectCanHaveIsNotFound(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "web")
	kit.Mount(&pod.Spec, "tls", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "certs/tls"}})
	c.AwaitWarning(c.Add(pod), "FailedMount", `secret "certs/tls" not found`)
	awaitPod(t, c, pod, "Pending Ready=False ContainerCreating")
	awaitUnready(t, env, pod, `secret "certs/tls" not found`)
}

// pkg/controller/certificates/rootcacertpublisher, pkg/controller/nodelifecycle's labelReconcileInfo,
// and pkg/kubelet/kubelet_pods.go, convertToAPIContainerStatuses.
func TestAnOrdinaryChartsPodStarts(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "web")
	pod.Spec.NodeSelector = map[string]string{"beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64"}
	kit.Mount(&pod.Spec, "access", corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{{
		ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: corev1.LocalObjectReference{Name: "kube-root-ca.crt"}, Items: []corev1.KeyToPath{{Key: "ca.crt", Path: "ca"}}},
	}}}})
	pod.Spec.InitContainers = []corev1.Container{{Name: "z", Image: "z"}, {Name: "y", Image: "y"}}
	pod.Spec.Containers = append(pod.Spec.Containers, corev1.Container{Name: "agent", Image: "agent"})
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(pod)))
	status, order := current(t, c, pod).Status, ""
	for _, container := range append(status.InitContainerStatuses, status.ContainerStatuses...) {
		order += container.Name + " "
	}
	if order != "z y agent app " {
		t.Errorf("the statuses are in the order %s", order)
	}
}

// pkg/probe/util.go, ResolveContainerPort.
func TestAProbeOfAnUndeclaredPortNeverPasses(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "web")
	pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromString("http")}}}
	awaitUnready(t, env, c.Add(pod), `Running; Readiness probe errored`, `no port named "http"`)
}

// pkg/util/node/node.go, GetNodeHostIPs.
func TestAHostNetworkPodHasItsNodesAddresses(t *testing.T) {
	env, c := spareNodes.take(t)
	dual := ownNode("dual")
	dual.Status.Addresses = []corev1.NodeAddress{
		{Type: corev1.NodeExternalIP, Address: "127.0.0.9"}, {Type: corev1.NodeInternalIP, Address: "127.0.0.2"},
		{Type: corev1.NodeInternalIP, Address: "127.0.0.3"}, {Type: corev1.NodeInternalIP, Address: "::1"},
	}
	pod := bound(kit.Pod("default", "agent"), "dual")
	// It comes before its node, and must not be judged by labels that the node is yet to get.
	pod.Spec.HostNetwork, pod.Spec.OS = true, &corev1.PodOS{Name: corev1.Linux}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(pod), c.Add(dual)))
	status := current(t, c, pod).Status
	if got := fmt.Sprint(status.PodIPs, status.HostIPs); got != "[{127.0.0.2} {::1}] [{127.0.0.2} {::1}]" {
		t.Errorf("got the addresses %s", got)
	}
}

// pkg/kubelet/kubelet.go, rejectPod, and pkg/kubelet/lifecycle/predicate.go.
func TestAKubeletRejectsWhatItCannotRun(t *testing.T) {
	env, c := spareNodes.take(t)
	var rivals []client.Object
	for i := range 6 {
		pod := bound(kit.Pod("default", fmt.Sprint("rival-", 9-i)), "node-1")
		pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: 80, HostPort: 80}}
		rivals = append(rivals, c.Add(pod))
	}
	kit.Must(t, env.WaitForReady(t.Context(), rivals[0]))
	for _, late := range rivals[1:] {
		kit.WantError(t, env.WaitForReady(t.Context(), late), "has failed", "Pod was rejected: Predicate NodePorts failed")
	}

	job := kit.Job("default", "tuned")
	job.Spec.BackoffLimit = ptr.To[int32](0)
	job.Spec.Template.Spec.SecurityContext = &corev1.PodSecurityContext{Sysctls: []corev1.Sysctl{{Name: "net.core.somaxconn", Value: "1024"}}}
	kit.WantError(t, env.WaitForReady(t.Context(), c.Add(job)), "has failed", `forbidden sysctl: "net.core.somaxconn"`)
	rejected := c.PodsOf(job)[0]
	if !rejected.CreationTimestamp.Before(rejected.Status.StartTime) {
		t.Errorf("a workload's pod was rejected in the second of its creation: %+v", rejected.Status)
	}

	windows := kit.Pod("default", "windows")
	windows.Spec.OS = &corev1.PodOS{Name: corev1.Windows}
	kit.WantError(t, env.SetPodState(t.Context(), c.Add(windows), kcmenv.PodUnready), "has finished", "OS field doesn't match")
}

// pkg/kubelet/kuberuntime/kuberuntime_manager.go, computePodResizeAction, and
// pkg/kubelet/allocation/allocation_manager.go, canResizePod.
func TestAResize(t *testing.T) {
	env, c := spareNodes.take(t)
	small := ownNode("small")
	small.Status.Capacity = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4")}
	pod, neighbour := bound(kit.Pod("default", "db"), "small"), bound(kit.Pod("default", "neighbour"), "small")
	pod.Spec.Containers[0].Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("1"), corev1.ResourceMemory: resource.MustParse("1Gi")}
	neighbour.Spec.Containers[0].Resources = pod.Spec.Containers[0].Resources
	pod.Spec.Containers[0].ResizePolicy = []corev1.ContainerResizePolicy{{ResourceName: corev1.ResourceMemory, RestartPolicy: corev1.RestartContainer}}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(small), c.Add(pod), c.Add(neighbour)))
	resize := func(requests string) error {
		return c.SubResource("resize").Patch(t.Context(), pod, strategic(`{"spec":{"containers":[{"name":"app","resources":{"requests":{`+requests+`}}}]}}`))
	}
	await := func(want string) {
		t.Helper()
		kit.Eventually(t, func() error {
			now := current(t, c, pod)
			has := now.Status.ContainerStatuses[0].Resources.Requests
			got := fmt.Sprint(has.Cpu(), " ", has.Memory(), " ", show(now), " ", kubelet.Condition(now.Status, corev1.PodResizePending).Reason)
			return kit.Unless(strings.TrimSpace(got) == want, "got %q, want %q", got, want)
		})
	}
	if realMinor(t) < 33 {
		kit.WantError(t, resize(`"cpu":"2"`), "could not find")
		return
	}
	const restarted = podRunning + " restarts=1 last=0"
	kit.Must(t, resize(`"cpu":"2"`))
	await("2 1Gi " + podRunning)
	kit.Must(t, resize(`"memory":"2Gi"`))
	await("2 2Gi " + restarted)
	kit.Must(t, resize(`"cpu":"4"`))
	await("2 2Gi " + restarted + " Deferred")
	c.Remove(neighbour)
	await("4 2Gi " + restarted)
	// Later versions refuse this at admission.
	if err := resize(`"cpu":"5"`); err != nil {
		kit.WantError(t, err, "forbidden", "enough")
		return
	}
	await("4 2Gi " + restarted + " Infeasible")
}

// k8s.io/component-helpers/nodedeclaredfeatures. From Kubernetes 1.36, the scheduler gives such a pod only to a node that declares the feature.
func TestNodesDeclareTheirFeatures(t *testing.T) {
	env, c := spareNodes.take(t)
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(ownNode("own"))))
	kit.Must(t, errors.Join(env.SetNodeReady(t.Context(), "node-1", false), env.SetNodeReady(t.Context(), "node-1", true)))
	declares := realMinor(t) >= 36
	for _, name := range []string{"own", "node-1", "node-2"} {
		listed, err := kubectl(t, env, "get", "node", name, "-o", "jsonpath={.status.declaredFeatures}")
		if err != nil || strings.Contains(listed, "RestartAllContainersOnContainerExits") != declares {
			t.Errorf("%s declares %q, with the error %v", name, listed, err)
		}
	}
	if !declares {
		return
	}
	pod := kit.Pod("default", "trainer")
	pod.Spec.InitContainers = []corev1.Container{{Name: "init", Image: "init"}}
	pod.Spec.Containers[0].RestartPolicy = ptr.To(corev1.ContainerRestartPolicyNever)
	pod.Spec.Containers[0].RestartPolicyRules = []corev1.ContainerRestartRule{{
		Action: "RestartAllContainers", ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: "In", Values: []int32{42}},
	}}
	kit.Must(t, errors.Join(env.WaitForReady(t.Context(), c.Add(pod)), env.SetPodState(t.Context(), pod, kcmenv.PodExited(42))))
	wantPod(t, c, pod, podRunning+" restarts=1 last=42")
	if init := current(t, c, pod).Status.InitContainerStatuses[0]; init.RestartCount != 1 {
		t.Errorf("the init container has not run again: %+v", init)
	}
}
