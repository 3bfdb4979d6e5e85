package kcmenv_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// showNode returns a node's conditions, and its taints without their prefix.
func showNode(c kit.Client, name string) string {
	n := node(name)
	c.WantPresent(n)
	var words []string
	for _, condition := range n.Status.Conditions {
		words = append(words, string(condition.Status))
	}
	for _, taint := range n.Spec.Taints {
		words = append(words, filepath.Base(taint.ToString()))
	}
	slices.Sort(words[len(n.Status.Conditions):])
	return fmt.Sprint(words)
}

const (
	nodeHealthy     = "[False False False True]"
	nodeUnreachable = "[Unknown Unknown Unknown Unknown unreachable:NoExecute unreachable:NoSchedule]"
)

// pkg/controller/nodelifecycle/node_lifecycle_controller.go, doNoScheduleTaintingPass and tryUpdateNodeHealth.
func TestANodesTaintsFollowItsState(t *testing.T) {
	env, c := spareNodes.take(t)
	n := node("node-1")
	await := func(want string) {
		t.Helper()
		kit.Eventually(t, func() error { return kit.Lacks(showNode(c, n.Name), want) })
	}
	c.Merge(n, `{"spec":{"unschedulable":true}}`)
	await("[False False False True unschedulable:NoSchedule]")
	c.Merge(n, `{"spec":{"unschedulable":false}}`)
	kit.Must(t, c.Status().Patch(t.Context(), n, strategic(`{"status":{"conditions":[{"type":"DiskPressure","status":"True"}]}}`)))
	await("[False True False True disk-pressure:NoSchedule]")

	pod := bound(kit.Pod("default", "web"), "node-2")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(pod)))
	n = node("node-2")
	for state, want := range map[string]string{"unreachable": nodeUnreachable, "NotReady": "[False False False False not-ready:NoExecute not-ready:NoSchedule]"} {
		annotate(c, n, "kcmenv/node-state", state)
		await(want)
		kcmtest.Settle(t, env) // The pod follows its node.
		awaitUnready(t, env, pod, "evicted only after its default toleration of 300 s", "LoseNode")
		annotate(c, n, "kcmenv/node-state", "Not"+state)
		c.AwaitWarning(n, "InvalidAnnotation", "Not"+state)
		kcmtest.Settle(t, env)
		kit.WantText(t, showNode(c, n.Name), want)
	}
	kit.Must(t, errors.Join(env.SetNodeReady(t.Context(), n.Name, true), env.WaitForReady(t.Context(), pod)))
	await(nodeHealthy)
}

// pkg/controller/tainteviction/taint_eviction.go.
func TestLoseNode(t *testing.T) {
	env, c := spareNodes.take(t)
	db, agent := kit.StatefulSet("default", "db", 1), kit.DaemonSet("default", "agent")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(db), c.Add(agent)))
	evicted := &c.PodsOf(db)[0]
	lost := evicted.Spec.NodeName
	tolerating := func(name string, seconds int64) *corev1.Pod {
		pod := bound(kit.Pod("default", name), lost)
		pod.Spec.Tolerations = []corev1.Toleration{{Key: corev1.TaintNodeUnreachable, Operator: "Exists", Effect: "NoExecute", TolerationSeconds: ptr.To(seconds)}}
		kit.Must(t, env.WaitForReady(t.Context(), c.Add(pod)))
		return pod
	}
	patient, hasty := tolerating("patient", 3600), tolerating("hasty", 2)

	t.Run("while it is lost", func(t *testing.T) {
		kcmtest.LoseNode(t, env, lost)
		kit.WantText(t, showNode(c, lost), nodeUnreachable)
		pod := current(t, c, evicted)
		if pod.DeletionTimestamp == nil || show(pod) != "Running Ready=False" || kubelet.Condition(pod.Status, corev1.DisruptionTarget).Reason != "DeletionByTaintManager" {
			t.Errorf("the pod has not been evicted: %+v", pod)
		}
		kcmtest.Settle(t, env)
		for _, pod := range append(c.PodsOf(agent), *current(t, c, patient), *current(t, c, hasty), *current(t, c, evicted)) {
			if goes := pod.Name == hasty.Name || pod.UID == evicted.UID; goes != (pod.DeletionTimestamp != nil) {
				t.Errorf("%s has the deletion time %v", pod.Name, pod.DeletionTimestamp)
			}
		}
		awaitUnready(t, env, db, "no kubelet has confirmed its deletion", "is unreachable")
		awaitUnready(t, env, patient, "evicted only after its toleration of 3600 s")
		agents := c.PodsOf(agent)
		stays := agents[slices.IndexFunc(agents, func(pod corev1.Pod) bool { return pod.Spec.NodeName == lost })]
		awaitUnready(t, env, &stays, "tolerates that for ever")
		dir := t.TempDir()
		kit.Must(t, env.ExportLogs(dir))
		kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), "LoseNode: pods default/db-0: deleted: its node "+lost+" is unreachable")
	})
	kit.WantText(t, showNode(c, lost), nodeHealthy)
	c.AwaitGone(evicted, hasty)
	kit.Must(t, env.WaitForReady(t.Context(), db, agent, patient))

	t.Run("a lost node may be deleted", func(t *testing.T) {
		kcmtest.LoseNode(t, env, "node-4")
		c.Remove(node("node-4"))
	})
}

func TestGPUsAreLentEvenlyAndOnlyWhileTheyAreWanted(t *testing.T) {
	env, c := spareNodes.take(t)
	gpu := corev1.ResourceList{"example.com/gpu": resource.MustParse("1")}
	trainers := func(namespace string) {
		t.Helper()
		set := kit.Deployment(namespace, "train", 4)
		set.Spec.Template.Spec.Containers[0].Resources.Limits = gpu
		kit.Must(t, env.WaitForReady(t.Context(), c.Add(set)))
		used := sets.New[string]()
		for _, pod := range c.PodsOf(set) {
			used.Insert(pod.Spec.NodeName)
		}
		if len(used) != 4 {
			t.Errorf("four pods are on %v", sets.List(used))
		}
	}
	for range 3 {
		t.Run("they are spread", func(t *testing.T) { trainers(kcmtest.Namespace(t, env)) })
		kcmtest.Settle(t, env)
		wantFreshNodes(t, c, 4)
	}

	// The pods of a test that does not clean up keep their loan only until a node has GPUs of its own.
	trainers("default")
	single := node("single")
	single.Annotations, single.Status.Capacity = map[string]string{"kcmenv/node-state": "Ready"}, gpu
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(single)))
	pair := kit.Deployment("default", "pair", 2)
	pair.Spec.Template.Spec.Containers[0].Resources.Limits = gpu
	awaitUnready(t, env, c.Add(pair), "1 of 2 replicas are ready", "5 Insufficient example.com/gpu")

	// Kubernetes' own way to advertise a resource is to patch only the capacity.
	c.Remove(pair)
	c.Remove(single)
	kcmtest.Settle(t, env)
	n := node("node-1")
	kit.Must(t, c.Status().Patch(t.Context(), n, strategic(`{"status":{"capacity":{"example.com/gpu":"1"}}}`)))
	kcmtest.Settle(t, env)
	if c.WantPresent(n); !n.Status.Allocatable["example.com/gpu"].Equal(gpu["example.com/gpu"]) {
		t.Errorf("the node has %v", n.Status.Allocatable)
	}
}
