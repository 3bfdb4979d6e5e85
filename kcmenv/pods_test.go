package kcmenv_test

import (
	"context"
	"fmt"
	"net/netip"
	"testing"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// show returns a pod's phase and readiness, and its first container's state and restarts.
func show(pod *corev1.Pod) string {
	shown := fmt.Sprint(pod.Status.Phase, " Ready=", kubelet.Condition(pod.Status, corev1.PodReady).Status)
	for _, c := range pod.Status.ContainerStatuses[:min(1, len(pod.Status.ContainerStatuses))] {
		if c.State.Waiting != nil {
			shown += " " + c.State.Waiting.Reason
		} else if c.State.Terminated != nil {
			shown += fmt.Sprint(" exit=", c.State.Terminated.ExitCode)
		}
		if last := c.LastTerminationState.Terminated; last != nil {
			shown += fmt.Sprint(" restarts=", c.RestartCount, " last=", last.ExitCode)
		}
	}
	return shown
}

const podRunning = "Running Ready=True"

func current(t *testing.T, c kit.Client, pod client.Object) *corev1.Pod {
	t.Helper()
	var now corev1.Pod
	kit.Must(t, c.Get(t.Context(), client.ObjectKeyFromObject(pod), &now))
	return &now
}

// wantPod does not wait, since the calls that steer a pod have.
func wantPod(t *testing.T, c kit.Client, pod client.Object, want string) {
	t.Helper()
	if got := show(current(t, c, pod)); got != want {
		t.Errorf("pod %s is %q, want %q", pod.GetName(), got, want)
	}
}

func awaitPod(t *testing.T, c kit.Client, pod client.Object, want string) {
	t.Helper()
	kit.Eventually(t, func() error {
		got := show(current(t, c, pod))
		return kit.Unless(got == want, "pod %s is %q, want %q", pod.GetName(), got, want)
	})
}

func TestWorkloadsBecomeReady(t *testing.T) {
	env, c, ns := nodes.use(t)
	web, db, agent := kit.Deployment(ns, "web", 3), kit.StatefulSet(ns, "db", 3), kit.DaemonSet(ns, "agent")
	greedy := corev1.ResourceList{"cpu": resource.MustParse("512"), "memory": resource.MustParse("4Ti"), "example.com/gpu": resource.MustParse("8"), "hugepages-2Mi": resource.MustParse("1Gi")}
	spec := &web.Spec.Template.Spec
	spec.Containers[0].Resources.Limits = greedy
	spec.InitContainers = []corev1.Container{{Name: "init", Image: "init"}, {Name: "sidecar", Image: "sidecar", RestartPolicy: ptr.To(corev1.ContainerRestartPolicyAlways)}}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(web), c.Add(db), c.Add(agent), c.Add(kit.Service(ns, "web"))))

	ips := sets.New[netip.Addr]()
	for _, workload := range []client.Object{web, db, agent} {
		for _, pod := range c.PodsOf(workload) {
			if ips.Insert(netip.MustParseAddr(pod.Status.PodIP)); show(&pod) != podRunning || pod.Status.HostIP == "" || pod.Status.StartTime == nil || len(pod.Status.Conditions) != 5 {
				t.Errorf("%s has the status %+v", pod.Name, pod.Status)
			}
		}
	}
	if len(ips) != 9 {
		t.Errorf("got the addresses %v, want nine", ips)
	}
	if inits := c.PodsOf(web)[0].Status.InitContainerStatuses; inits[0].State.Terminated == nil || inits[1].State.Running == nil {
		t.Errorf("got the init containers %+v", inits)
	}
}

func TestAPodWaitsForWhatItRefersTo(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "web")
	pod.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "example.com/registered"}}
	kit.Mount(&pod.Spec, "settings", corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "settings"}}})
	pod.Spec.Containers[0].Env = []corev1.EnvVar{{Name: "PASSWORD", ValueFrom: &corev1.EnvVarSource{
		SecretKeyRef: &corev1.SecretKeySelector{LocalObjectReference: corev1.LocalObjectReference{Name: "login"}, Key: "password"},
	}}}
	c.AwaitWarning(c.Add(pod), "FailedMount: ", `configmap "settings" not found`)
	awaitPod(t, c, pod, "Pending Ready=False ContainerCreating")
	awaitUnready(t, env, pod, `volume "settings" : configmap "settings" not found`)
	for _, ctx := range []context.Context{kit.Within(t, 0), briefly(t)} {
		kit.WantError(t, env.SetPodState(ctx, pod, kcmenv.PodUnready), "has not reached the state Unready", `configmap "settings" not found`)
	}
	kit.Must(t, env.SetPodState(t.Context(), pod, kcmenv.PodReady))

	c.Add(kit.ConfigMap(ns, "settings"))
	awaitUnready(t, env, pod, `container "app" waits with CreateContainerConfigError: secret "login" not found`)
	secret := c.Add(&corev1.Secret{ObjectMeta: kit.Meta(ns, "login")})
	c.AwaitWarning(pod, "Failed: ", "couldn't find key password in Secret "+ns+"/login")
	c.Merge(secret, `{"stringData":{"password":"x"}}`)
	awaitUnready(t, env, pod, `readiness gate "example.com/registered" does not exist`)
	wantPod(t, c, pod, "Running Ready=False")

	open := strategic(`{"status":{"conditions":[{"type":"example.com/registered","status":"True"}]}}`)
	kit.Must(t, c.Status().Patch(t.Context(), pod, open))
	kit.Must(t, env.WaitForReady(t.Context(), pod))
}

func TestADeletedPodEndsAndKeepsItsFinalizers(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := c.Add(kit.Held(kit.Pod(ns, "held")))
	kit.Must(t, env.WaitForReady(t.Context(), pod))
	c.Remove(pod)
	awaitPod(t, c, pod, "Succeeded Ready=False exit=0")
	kit.Eventually(t, func() error {
		return kit.Unless(*current(t, c, pod).DeletionGracePeriodSeconds == 0, "its deletion is not confirmed")
	})
	wantStuck(t, env, pod, kit.Finalizer)
	c.Release(pod)
	c.AwaitGone(pod)
}

func TestAPodFailsAtItsDeadline(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := kit.Pod(ns, "slow")
	pod.Spec.ActiveDeadlineSeconds = ptr.To[int64](2)
	awaitPod(t, c, c.Add(pod), "Failed Ready=False exit=143")
	kit.WantError(t, env.WaitForReady(t.Context(), pod), "has failed", "longer than the specified deadline")
}

func TestAnEvictedJobPodIsNoSuccess(t *testing.T) {
	env, c, ns := nodes.use(t)
	job := kit.Job(ns, "backup")
	job.Spec.BackoffLimit = ptr.To[int32](0)
	kit.Must(t, env.SetPodState(t.Context(), c.Add(job), kcmenv.PodReady))
	c.Remove(&c.PodsOf(job)[0])
	kit.WantError(t, env.WaitForReady(t.Context(), job), "has failed", "BackoffLimitExceeded")
}

// The test is in the clean-up of its namespace, which fails if that sticks.
func TestANamespaceGoesWithPodsInAnyState(t *testing.T) {
	env, c, ns := nodes.use(t)
	for i, state := range []kcmenv.PodState{kcmenv.PodPending, kcmenv.PodUnready, kcmenv.PodNoImage, kcmenv.PodManual, kcmenv.PodExited(1)} {
		job := kit.Job(ns, fmt.Sprint("job-", i))
		job.Spec.PodReplacementPolicy, job.Spec.Template.Annotations = ptr.To(batchv1.Failed), map[string]string{"kcmenv/pod-state": string(state)}
		c.Add(job)
	}
	nowhere := kit.Job(ns, "job-5")
	nowhere.Spec.PodReplacementPolicy, nowhere.Spec.Template.Spec.NodeSelector = ptr.To(batchv1.Failed), map[string]string{"no": "where"}
	c.Add(nowhere)
	c.Add(kit.BoundPod(ns, "stranded"))
	kit.Must(t, env.SetPodState(t.Context(), c.Add(kit.StatefulSet(ns, "db", 1)), kcmenv.PodCrashing))
	for i := range 6 {
		job := &metav1.PartialObjectMetadata{ObjectMeta: kit.Meta(ns, fmt.Sprint("job-", i))}
		kit.Eventually(t, func() error { return kit.Unless(len(c.PodsOf(job)) > 0, "%s has no pod", job.Name) })
	}
}
