package kcmenv_test

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func node(name string) *corev1.Node { return &corev1.Node{ObjectMeta: kit.Meta("", name)} }

// wantFreshNodes checks that the cluster has just the nodes that Start makes.
func wantFreshNodes(t *testing.T, c kit.Client, count int) {
	t.Helper()
	var list corev1.NodeList
	if kit.Must(t, c.List(t.Context(), &list)); len(list.Items) != count {
		t.Fatalf("got %d nodes, want %d", len(list.Items), count)
	}
	for i, n := range list.Items {
		labels := fmt.Sprintf("map[beta.kubernetes.io/arch:amd64 beta.kubernetes.io/os:linux kubernetes.io/arch:amd64 kubernetes.io/hostname:node-%d kubernetes.io/os:linux topology.kubernetes.io/region:region-1 topology.kubernetes.io/zone:zone-%d]", i+1, i%3+1)
		ready := n.Status.Conditions[len(n.Status.Conditions)-1]
		if fmt.Sprint(n.Labels) != labels || len(n.Spec.Taints) > 0 || n.Spec.Unschedulable || n.DeletionTimestamp != nil ||
			ready.Type != corev1.NodeReady || ready.Status != corev1.ConditionTrue || len(n.Status.Allocatable) != 4 {
			t.Errorf("got %+v", n)
		}
	}
}

func TestNodesAreReadyAtStartAndAfterReset(t *testing.T) {
	env, c := spareNodes.take(t)
	wantFreshNodes(t, c, 4)
	db := kit.StatefulSet("default", "db", 2)
	db.Spec.Template.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"example.com/gpu": resource.MustParse("1")}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(db), c.Add(kit.DaemonSet("default", "agent"))))

	kit.Must(t, errors.Join(env.SetNodeReady(t.Context(), "node-1", false), env.SetPodState(t.Context(), kit.Namespace("default"), kcmenv.PodManual)))
	c.Merge(node("node-2"), `{"metadata":{"labels":{"disk":"ssd"}},"spec":{"providerID":"fixed://2","unschedulable":true,"taints":[{"key":"a","effect":"NoSchedule"}]}}`)
	c.Remove(node("node-3"))
	c.Merge(node("node-4"), `{"metadata":{"finalizers":["example.com/hold"]}}`)
	c.Remove(node("node-4"))
	c.Add(node("node-5"))
	c.Remove(defaultClass())
	c.Add(&storagev1.StorageClass{ObjectMeta: defaultClass().ObjectMeta, Provisioner: "example.com/disks"})
	for range 2 {
		kit.Must(t, env.Reset(t.Context()))
		wantFreshNodes(t, c, 4)
		var volumes corev1.PersistentVolumeList
		if kit.Must(t, c.List(t.Context(), &volumes)); len(volumes.Items)+len(c.PodsOf(db)) > 0 {
			t.Errorf("the volumes %v and the pods %v remain", volumes.Items, c.PodsOf(db))
		}
		kit.Must(t, env.WaitForReady(t.Context(), c.Add(kit.StatefulSet("default", "db", 2))))
		annotate(c, defaultClass(), "storageclass.kubernetes.io/is-default-class", "false")
	}
}

func TestALostNode(t *testing.T) {
	env, c := spareNodes.take(t)
	db := c.Add(kit.StatefulSet("default", "db", 1))
	kit.Must(t, env.WaitForReady(t.Context(), db))
	pod := &c.PodsOf(db)[0]
	lost := node(pod.Spec.NodeName)
	for _, ready := range []bool{false, true, false} {
		kit.Must(t, env.SetNodeReady(t.Context(), lost.Name, ready))
		wantPod(t, c, pod, map[bool]string{true: podRunning, false: "Running Ready=False"}[ready])
		if lost = node(lost.Name); c.Exists(lost) && strings.Contains(fmt.Sprint(lost.Spec.Taints), corev1.TaintNodeNotReady) == ready {
			t.Errorf("when ready is %t, got the taints %v", ready, lost.Spec.Taints)
		}
	}
	awaitUnready(t, env, lost, "Ready is False")
	awaitUnready(t, env, db, "is not ready; bring it back with SetNodeReady")
	kit.WantError(t, env.SetPodState(t.Context(), pod, kcmenv.PodCrashing), "SetNodeReady")
	web := c.Add(kit.Deployment("default", "web", 2))
	kit.Must(t, env.WaitForReady(t.Context(), web))

	c.Remove(pod)
	wantStuck(t, env, pod, "no kubelet has confirmed its deletion", "SetNodeReady")
	awaitUnready(t, env, db, "no kubelet has confirmed its deletion")
	annotate(c, lost, "kcmenv/node-state", "Ready")
	kit.Must(t, errors.Join(env.WaitForDeletion(t.Context(), pod), env.WaitForReady(t.Context(), db, lost)))

	// An eviction has its own reason, and not its owner's.
	pod = &c.PodsOf(db)[0]
	tainted := node(pod.Spec.NodeName)
	c.Merge(tainted, `{"spec":{"taints":[{"key":"a","effect":"NoExecute"}]}}`)
	c.AwaitGone(pod)
	c.Merge(tainted, `{"spec":{"taints":null}}`)
	dir := t.TempDir()
	kit.Must(t, env.ExportLogs(dir))
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), "pods default/db-0: deleted: Taint manager: deleting due to NoExecute taint")

	t.Run("its pods go with their test's namespace", func(t *testing.T) {
		pod := kit.Pod(kcmtest.Namespace(t, env), "web")
		pod.Spec.NodeName = lost.Name
		kit.Must(t, errors.Join(env.WaitForReady(t.Context(), c.Add(pod)), env.SetNodeReady(t.Context(), lost.Name, false)))
	})
}

func TestATestsOwnNodes(t *testing.T) {
	env, c := spareNodes.take(t)
	kubeconfig := kit.WriteFile(t, filepath.Join(t.TempDir(), "kubeconfig"), string(env.KubeConfig))
	plain, small := node("plain"), node("small")
	small.Annotations = map[string]string{"kcmenv/node-state": "Ready"}
	// Nothing listens there, and the API server must not even try.
	small.Status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeInternalIP, Address: "127.0.0.1"}}
	small.Status.Capacity = corev1.ResourceList{"example.com/gpu": resource.MustParse("1")}
	version := c.Add(plain).GetResourceVersion()
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(small)))

	gpuPod := func(name string) *corev1.Pod {
		pod := kit.Pod("default", name)
		pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"example.com/gpu": resource.MustParse("1")}
		return pod
	}
	first, urgent, anywhere := gpuPod("first"), gpuPod("urgent"), kit.Pod("default", "anywhere")
	anywhere.Spec.NodeName = "node-1"
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(first), c.Add(anywhere)))
	awaitUnready(t, env, c.Add(gpuPod("second")), "Insufficient example.com/gpu")

	for pod, want := range map[string]string{"first": "invalid port", "anywhere": "no preferred addresses"} {
		for _, args := range [][]string{{"logs", pod}, {"exec", pod, "--", "true"}, {"port-forward", pod, ":80"}} {
			output, err := exec.Command(env.ControlPlane.KubectlPath, append([]string{"--kubeconfig", kubeconfig, "--cache-dir", t.TempDir()}, args...)...).CombinedOutput()
			kit.WantError(t, fmt.Errorf("%w: %s", err, output), "exit status 1", want)
		}
	}

	logged.AwaitLine(t, "no container runs", "pods/log default/anywhere")

	urgent.Spec.PriorityClassName = c.Add(&schedulingv1.PriorityClass{ObjectMeta: kit.Meta("", "urgent"), Value: 1}).GetName()
	kit.Eventually(t, func() error { return c.Create(t.Context(), urgent) })
	kit.Must(t, env.WaitForReady(t.Context(), urgent))
	c.WantGone(first)
	logged.AwaitLine(t, "default/first", "preempting to accommodate a higher priority pod")

	annotate(c, small, "kcmenv/node-state", "Down")
	c.AwaitWarning(small, "InvalidAnnotation", `"Down" is not a node state`)
	kit.WantError(t, env.SetNodeReady(t.Context(), "plain", true), "not simulated", "kcmenv/node-state")
	if c.WantPresent(plain); plain.ResourceVersion != version {
		t.Errorf("a node without the annotation was changed: %+v", plain)
	}
}

func TestTheSchedulerOutlastsAnOutageAndItsDeathIsReported(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{Nodes: 1, ControllerManager: controllers("-job")}
	config, err := env.Start()
	kit.Must(t, err)
	defer env.Stop() //nolint:errcheck // For an early failure; the result is checked below.
	c, server := kit.NewClient(t, config), env.ControlPlane.APIServer
	awaitUnready(t, env, c.Add(kit.Job("default", "backup")), "job-controller is off; add +job to KCM_CONTROLLERS")
	before := onePID(t, runDir(env), kit.Scheduler)
	kit.Must(t, errors.Join(env.ControllerManager.Stop(), server.Stop(), server.Start(), env.ControllerManager.Start(t.Context(), config)))
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(kit.StatefulSet("default", "db", 1))))
	if onePID(t, runDir(env), kit.Scheduler) == before {
		t.Error("the scheduler was left to its own back-off")
	}

	killOne(t, runDir(env), kit.Scheduler)
	logged.AwaitLine(t, "kube-scheduler has died", "signal: killed")
	awaitUnready(t, env, c.Add(kit.Pod("default", "web")), "kube-scheduler is dead: kube-scheduler exited (signal: killed)")
	logs := t.TempDir()
	kit.Must(t, env.ExportLogs(logs))
	kit.WantText(t, kit.ReadFile(t, filepath.Join(logs, "kube-scheduler.log")), "Starting Kubernetes Scheduler")
	kit.WantError(t, env.Stop(), "kube-scheduler exited (signal: killed)")
}

func TestNodesInAFleet(t *testing.T) {
	t.Parallel()
	dual, hooked := &kcmenv.Environment{Nodes: 2}, &kcmenv.Environment{Nodes: 1, WebhookInstallOptions: unservedWebhooks()}
	dual.ControlPlane.GetAPIServer().Configure().Set("service-cluster-ip-range", "10.0.0.0/24,fd00::/108")
	fleet := kcmenv.Fleet{"dual": dual, "hooked": hooked}
	kit.Must(t, fleet.Start(t.Context()))
	defer func() { kit.Must(t, fleet.Stop()) }()

	c, service := kit.NewClient(t, dual.Config), kit.Service("default", "web")
	service.Spec.IPFamilies = []corev1.IPFamily{corev1.IPv6Protocol}
	pod := c.Add(kit.Pod("default", "web"))
	kit.Must(t, dual.WaitForReady(t.Context(), pod, c.Add(service)))
	kit.Must(t, dual.SetNodeReady(t.Context(), "node-1", false))
	wantFreshNodes(t, kit.NewClient(t, hooked.Config), 1)
	kit.WantError(t, hooked.SetNodeReady(t.Context(), "node-1", false), "unserved.example.com")
}

func TestAWriteThatAdmissionRefusesIsExplained(t *testing.T) {
	env, c, ns := nodes.use(t)
	hook := validatingWebhook(strings.Trim(ns[max(0, len(ns)-20):], "-"), []string{"pods/status", "configmaps"}, "*")
	hook.Webhooks[0].ClientConfig.Service, hook.Webhooks[0].ClientConfig.URL = nil, ptr.To("https://127.0.0.1:1")
	hook.Webhooks[0].NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: ns}}
	c.Add(hook)
	kit.Eventually(t, func() error {
		return kit.Unless(c.Create(t.Context(), kit.ConfigMap(ns, "canary"), client.DryRunAll) != nil, "the webhook is not in force")
	})
	pod := c.Add(kit.Pod(ns, "web"))
	awaitUnready(t, env, pod, "SimulationFailed", "failed calling webhook")
	c.Remove(hook)
	kit.Must(t, env.WaitForReady(t.Context(), pod))
}
