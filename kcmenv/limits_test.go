package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func TestABadImageStaysBadThroughARollback(t *testing.T) {
	env, c, ns := nodes.use(t)
	db := kit.StatefulSet(ns, "db", 1)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodNoImage.ForImage("app:2").WithMessage("manifest unknown")))
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(db)))
	setImage(t, c, db, "app:2")
	awaitUnready(t, env, db, `held in the state ImagePullBackOff image=app:2 message="manifest unknown" by its namespace's annotation`)

	// pkg/controller/statefulset/stateful_set_control.go waits for the bad pod, even once its revision is withdrawn.
	setImage(t, c, db, "app:1")
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodCrashing.ForImage("app:3")))
	stuck := kit.Pod(ns, "db-0")
	if bad := current(t, c, stuck); bad.Spec.Containers[0].Image == "app:2" {
		wantPod(t, c, stuck, "Pending Ready=False ImagePullBackOff")
		c.Remove(bad)
	}
	kit.Must(t, env.WaitForReady(t.Context(), db))

	setImage(t, c, db, "app:3")
	awaitUnready(t, env, db, "held in the state CrashLoopBackOff image=app:3")
	kit.Must(t, errors.Join(env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodReady), env.WaitForReady(t.Context(), db)))
}

// pkg/kubelet/kubelet_pods.go, getPhase.
func TestAMigrationFailsInAnInitContainer(t *testing.T) {
	env, c, ns := nodes.use(t)
	const message = "relation \"users\" exists;\n\timage=é\\"
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodExited(3).ForContainer("migrate").WithMessage(message)))
	job := kit.Job(ns, "upgrade")
	job.Spec.Template.Spec.InitContainers = []corev1.Container{{Name: "migrate", Image: "app:1"}}
	// The controller's back-off would add up to more than the wait may take.
	job.Spec.BackoffLimit = ptr.To[int32](3)
	kit.WantError(t, env.WaitForReady(t.Context(), c.Add(job)), "has failed", `container "migrate" exited with code 3 (Error): relation "users" exists`)
	pod := c.PodsOf(job)[0]
	wantPod(t, c, &pod, "Failed Ready=False PodInitializing")
	if got := pod.Status.InitContainerStatuses[0].State.Terminated.Message; got != message {
		t.Errorf("got the message %q", got)
	}
}

func TestASidecarDies(t *testing.T) {
	env, c, ns := nodes.use(t)
	web := kit.Deployment(ns, "web", 2)
	web.Spec.Template.Spec.InitContainers = []corev1.Container{{Name: "proxy", Image: "proxy", RestartPolicy: ptr.To(corev1.ContainerRestartPolicyAlways)}}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(web)))
	for _, step := range []struct {
		state      kcmenv.PodState
		pod, proxy string
	}{
		{kcmenv.PodOOMKilled.ForContainer("proxy"), podRunning, "1 137 OOMKilled"},
		{kcmenv.PodCrashing.ForImage("proxy:latest"), "Running Ready=False", "2 1 Error"},
		{kcmenv.PodOOMKilled, "Running Ready=False restarts=1 last=137", "2 1 Error"},
		{kcmenv.PodReady.ForImage("proxy"), podRunning + " restarts=1 last=137", "3 1 Error"},
	} {
		kit.Must(t, env.SetPodState(t.Context(), web, step.state))
		for _, pod := range c.PodsOf(web) {
			proxy := pod.Status.InitContainerStatuses[0]
			last := proxy.LastTerminationState.Terminated
			if got := fmt.Sprint(proxy.RestartCount, " ", last.ExitCode, " ", last.Reason); got != step.proxy || show(&pod) != step.pod {
				t.Errorf("after %s, the pod is %q and its sidecar %q", step.state, show(&pod), got)
			}
		}
	}
}

func TestALimitThatFitsNothingIsAnError(t *testing.T) {
	env, c, ns := nodes.use(t)
	web, pod := kit.Deployment(ns, "web", 1), kit.Pod(ns, "alone")
	pod.Spec.InitContainers = []corev1.Container{{Name: "init", Image: "init"}}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(web), c.Add(pod)))
	for _, target := range []client.Object{web, pod, &c.PodsOf(web)[0]} {
		for _, state := range []kcmenv.PodState{kcmenv.PodUnready.ForContainer("ap"), kcmenv.PodUnready.ForImage("app:9")} {
			err := env.SetPodState(t.Context(), target, state)
			if kit.WantError(t, err, "no container matches", `"app" with the image "app:1"`); errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("it waited out its time: %v", err)
			}
		}
	}
	kit.WantError(t, env.SetPodState(t.Context(), pod, kcmenv.PodExited(1).ForContainer("init")), `container "init" has finished`, "before the pod is created")
	kit.WantError(t, env.SetPodState(t.Context(), pod, kcmenv.PodUnready.ForImage("")), `"" is not an image`)
	kit.WantError(t, env.SetPodState(t.Context(), pod, ""), "the state is empty")
	kit.Must(t, env.SetPodState(t.Context(), pod, kcmenv.PodCrashing.ForContainer("app")))
	kit.WantError(t, env.SetPodState(t.Context(), pod, kcmenv.PodExited(2)), "overruled by its state CrashLoopBackOff container=app")
	annotate(c, pod, "kcmenv/pod-state", "Unready container=ap")
	c.AwaitWarning(pod, "InvalidAnnotation", "no container matches")
}

func TestSteppingThroughARolloutByName(t *testing.T) {
	env, c, ns := nodes.use(t)
	db := kit.StatefulSet(ns, "db", 3)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodUnready))
	c.Add(db)
	for i := range 3 {
		kit.Must(t, env.SetPodState(t.Context(), kit.Pod(ns, fmt.Sprint("db-", i)), kcmenv.PodReady))
	}
	kit.Must(t, env.WaitForReady(t.Context(), db))

	kit.Eventually(t, func() error {
		err := env.SetPodState(briefly(t), kit.Pod(ns, "db-0"), kcmenv.PodReady.ForImage("app:2"))
		return kit.Lacks(fmt.Sprint(err), "has not been replaced", `"app" with the image "app:1"`)
	})
	setImage(t, c, db, "app:2")
	for i := 2; i >= 0; i-- {
		pod := kit.Pod(ns, fmt.Sprint("db-", i))
		kit.Must(t, env.SetPodState(t.Context(), pod, kcmenv.PodReady.ForImage("app:2")))
		if now := current(t, c, pod); now.Spec.Containers[0].Image != "app:2" || show(now) != podRunning {
			t.Errorf("%s is %s with %s", now.Name, show(now), now.Spec.Containers[0].Image)
		}
	}
}

func TestAStateWaitsForThePodsReplacement(t *testing.T) {
	env, c, ns := nodes.use(t)
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(kit.StatefulSet(ns, "db", 1))))
	pod := kit.Pod(ns, "db-0")
	c.Merge(pod, `{"metadata":{"finalizers":["`+kit.Finalizer+`"]}}`)
	c.Remove(pod)
	kit.WantError(t, env.SetPodState(briefly(t), pod, kcmenv.PodPending), "has not reached the state Pending", kit.Finalizer)

	// Pending can be reached only if the call gets to a new pod before its kubelet does.
	names, steered := []string{"db-0", "a", "b", "c"}, make(chan error)
	for _, name := range names {
		go func() { steered <- env.SetPodState(t.Context(), kit.Pod(ns, name), kcmenv.PodPending) }()
	}
	kit.WantError(t, env.SetPodState(briefly(t), kit.Pod(ns, "absent"), kcmenv.PodReady), "does not exist")
	c.Release(pod)
	for _, name := range names[1:] {
		c.Add(bound(kit.Pod(ns, name), "node-1"))
	}
	for range names {
		kit.Must(t, <-steered)
	}
	for _, name := range names {
		wantPod(t, c, kit.Pod(ns, name), "Pending Ready=False ContainerCreating")
	}
}

func TestAMistypedStateReleasesNothing(t *testing.T) {
	env, c, ns := nodes.use(t)
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodPending))
	held, crashing := c.Add(kit.Pod(ns, "held")), c.Add(kit.Pod(ns, "crashing"))
	kit.Must(t, env.SetPodState(t.Context(), crashing, kcmenv.PodCrashing))
	for _, object := range []client.Object{crashing, kit.Namespace(ns)} {
		annotate(c, object, "kcmenv/pod-state", "Redy")
		c.AwaitWarning(object, "InvalidAnnotation", `"Redy" is not a pod state`)
	}
	// This has the kubelet look at every pod there.
	kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodUnready.ForImage("other")))
	awaitPod(t, c, held, "Pending Ready=False ContainerCreating")
	wantPod(t, c, crashing, "Running Ready=False CrashLoopBackOff restarts=1 last=1")
}
