package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func annotate(c kit.Client, object client.Object, name, value string) {
	c.Merge(object, `{"metadata":{"annotations":{"`+name+`":"`+value+`"}}}`)
}

func setImage(t *testing.T, c kit.Client, workload client.Object, image string) {
	t.Helper()
	patch := `{"spec":{"template":{"spec":{"containers":[{"name":"app","image":"` + image + `"}]}}}}`
	kit.Must(t, c.Patch(t.Context(), workload, strategic(patch)))
}

func TestSetPodStateReturnsOnceTheStatusIsWritten(t *testing.T) {
	env, c, ns := nodes.use(t)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodPending))
	pod := c.Add(kit.Pod(ns, "web"))
	for _, step := range []struct {
		state kcmenv.PodState
		want  string
	}{
		{kcmenv.PodNoImage, "Pending Ready=False ImagePullBackOff"},
		{kcmenv.PodPending, "Pending Ready=False ContainerCreating"},
		{kcmenv.PodUnready, "Running Ready=False"},
		{kcmenv.PodReady, podRunning},
		{kcmenv.PodExited(3), podRunning + " restarts=1 last=3"},
		{kcmenv.PodExited(3), podRunning + " restarts=2 last=3"},
		{kcmenv.PodCrashing, "Running Ready=False CrashLoopBackOff restarts=3 last=1"},
		{kcmenv.PodReady, podRunning + " restarts=4 last=1"},
	} {
		kit.Must(t, env.SetPodState(t.Context(), pod, step.state))
		wantPod(t, c, pod, step.want)
	}
	kit.WantError(t, env.SetPodState(t.Context(), pod, kcmenv.PodPending), ns+"/web", "have started", "namespace")
	if got := current(t, c, pod).Annotations["kcmenv/pod-state"]; got != "Ready" {
		t.Errorf("a state that was refused left the annotation %q", got)
	}
}

func TestSteeringRefusesWhatCannotWork(t *testing.T) {
	env, c, ns := nodes.use(t)
	done := kit.Pod(ns, "done")
	done.Spec.RestartPolicy = corev1.RestartPolicyNever
	kit.WantError(t, env.SetPodState(t.Context(), c.Add(done), kcmenv.PodCrashing), "restartPolicy is Never", "Exited:1")
	for range 2 {
		kit.Must(t, env.SetPodState(t.Context(), done, kcmenv.PodExited(0)))
	}
	for want, object := range map[string]client.Object{
		"has finished":         done,
		`"absent" not found`:   kit.Namespace("absent"),
		`"n1" does not exist`:  c.Add(kit.BoundPod(ns, "stranded")),
		"such as a Deployment": c.Add(kit.ConfigMap(ns, "settings")),
		"is nil":               (*corev1.Pod)(nil),
		"has no namespace":     kit.Pod("", "web"),
	} {
		kit.WantError(t, env.SetPodState(t.Context(), object, kcmenv.PodUnready), want)
	}
	kit.WantError(t, env.SetPodState(t.Context(), done, "Running"), `"Running" is not a pod state; use Ready`)
	kit.WantError(t, env.SetNodeReady(t.Context(), "node-4", false), "no such node", "node-1 to node-3")
	kit.WantError(t, new(kcmenv.Environment).SetPodState(t.Context(), done, kcmenv.PodReady), "call Start")

	err := env.SetPodState(briefly(t), kit.Deployment(ns, "absent", 1), kcmenv.PodReady)
	if kit.WantError(t, err, "no live pod", "does not exist"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("%v does not wrap the context's error", err)
	}
}

func TestANamespacesStateStallsTheNextRollout(t *testing.T) {
	env, c, ns := nodes.use(t)
	web, own := kit.Deployment(ns, "web", 2), c.Add(kit.Pod(ns, "own"))
	kit.Must(t, errors.Join(env.WaitForReady(t.Context(), c.Add(web)), env.SetPodState(t.Context(), own, kcmenv.PodReady)))
	old := c.PodsOf(web)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodUnready))
	wantPod(t, c, &old[0], "Running Ready=False")
	wantPod(t, c, own, podRunning)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodReady))

	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodNoImage))
	setImage(t, c, web, "app:2")
	awaitUnready(t, env, web, "1 of 2 replicas are updated", "held in the state ImagePullBackOff by its namespace's annotation")
	wantPod(t, c, &old[0], podRunning)
	wantPod(t, c, &old[1], podRunning)

	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodReady))
	kit.Must(t, env.WaitForReady(t.Context(), web))
	c.AwaitGone(&old[0], &old[1])
}

func TestSteeringAWorkloadReachesAllItsPodsAndNoOthers(t *testing.T) {
	env, c, ns := nodes.use(t)
	owner, web, other := c.Add(kit.Custom("Widget", ns, "owner")), kit.Deployment(ns, "web", 3), c.Add(kit.Deployment(ns, "other", 1))
	c.Add(web, owner)
	kit.Must(t, env.WaitForReady(t.Context(), web, other))
	for _, target := range []client.Object{web, owner} {
		kit.Must(t, env.SetPodState(t.Context(), target, kcmenv.PodUnready))
		// The Deployment's own status is still out of date.
		kit.WantError(t, env.WaitForReady(briefly(t), web), "and 2 more: Running; held in the state Unready by its annotation")
		wantPod(t, c, &c.PodsOf(other)[0], podRunning)
		kit.Must(t, errors.Join(env.SetPodState(t.Context(), target, kcmenv.PodReady), env.WaitForReady(t.Context(), web)))
	}
}

func TestAJobRunsUntilItIsTold(t *testing.T) {
	env, c, ns := nodes.use(t)
	job := kit.Job(ns, "backup")
	awaitUnready(t, env, c.Add(job), "with 1 active", "call SetPodState with PodExited(0)")
	// The controller's back-off would add up to more than the minute and a half that these calls may take.
	for _, code := range []int32{1, 1, 1, 1, 0} {
		kit.Must(t, env.SetPodState(t.Context(), job, kcmenv.PodExited(code)))
	}
	kit.Must(t, env.WaitForReady(t.Context(), job))
	if c.WantPresent(job); job.Status.Failed != 4 || job.Status.Succeeded != 1 {
		t.Errorf("got the status %+v", job.Status)
	}
	kit.WantError(t, env.SetPodState(t.Context(), job, kcmenv.PodReady), "has finished")
}

func TestTheAnnotationSteersToo(t *testing.T) {
	_, c, ns := nodes.use(t)
	namespace := kit.Namespace(ns)
	annotate(c, namespace, "kcmenv/pod-state", "pending")
	pod := c.Add(kit.Pod(ns, "web"))
	awaitPod(t, c, pod, "Pending Ready=False ContainerCreating")
	annotate(c, pod, "kcmenv/pod-state", "Exited:2")
	awaitPod(t, c, pod, podRunning+" restarts=1 last=2")

	annotate(c, pod, "kcmenv/pod-state", "Pending")
	c.AwaitWarning(pod, "InvalidAnnotation", "cannot reach the state Pending")
	annotate(c, pod, "kcmenv/pod-state", "Redy")
	c.AwaitWarning(pod, "InvalidAnnotation", `"Redy" is not a pod state`)
	annotate(c, namespace, "kcmenv/pod-state", "Broken")
	c.AwaitWarning(namespace, "InvalidAnnotation", `"Broken" is not a pod state`)
	wantPod(t, c, pod, podRunning+" restarts=1 last=2")
}

func TestAManualPodIsLeftToTheTest(t *testing.T) {
	env, c, ns := nodes.use(t)
	set := &appsv1.StatefulSet{ObjectMeta: kit.Meta(ns, "db")}
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodManual))
	c.Add(kit.StatefulSet(ns, "db", 1))
	awaitUnready(t, env, set, "held in the state Manual")
	pod := &c.PodsOf(set)[0]
	kit.Must(t, c.Status().Patch(t.Context(), pod, client.RawPatch(types.MergePatchType, []byte(`{"status":{"phase":"Running","conditions":[{"type":"Ready","status":"True"}]}}`))))
	kit.Must(t, env.WaitForReady(t.Context(), set))
	if status := current(t, c, pod).Status; status.PodIP != "" || len(status.ContainerStatuses) > 0 {
		t.Errorf("the kubelet wrote %+v", status)
	}
	c.Remove(pod)
	wantStuck(t, env, pod, "held in the state Manual", "grace period of 0")
	kit.Must(t, errors.Join(env.SetPodState(t.Context(), pod, kcmenv.PodReady), env.WaitForDeletion(t.Context(), pod)))
}

func TestARestartMakesThePodUnreadyForAMoment(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod := c.Add(kit.Pod(ns, "web"))
	kit.Must(t, env.WaitForReady(t.Context(), pod))
	events, err := kubernetes.NewForConfigOrDie(env.Config).CoreV1().Pods(ns).Watch(t.Context(), metav1.ListOptions{ResourceVersion: current(t, c, pod).ResourceVersion})
	kit.Must(t, err)
	defer events.Stop()
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodExited(2)))
	for _, want := range []string{"Running Ready=False restarts=1 last=2", podRunning + " restarts=1 last=2"} {
		if got := show((<-events.ResultChan()).Object.(*corev1.Pod)); got != want {
			t.Fatalf("saw %q, want %q", got, want)
		}
	}
}

func TestSteeringPassesOverPodsThatTheirControllerDeletes(t *testing.T) {
	env, c, ns := nodes.use(t)
	web := c.Add(kit.Deployment(ns, "web", 4))
	for i := range 8 {
		kit.Must(t, env.WaitForReady(t.Context(), web))
		setImage(t, c, web, fmt.Sprint("app:", i+2))
		kit.Must(t, env.SetPodState(t.Context(), web, kcmenv.PodExited(1)))
	}
}
