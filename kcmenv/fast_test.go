package kcmenv_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func TestBothModesPassThroughTheSameStates(t *testing.T) {
	t.Parallel()
	podsFirst := realMinor(t) >= 33
	for name, plane := range map[string]*shared{"stock": stock, "fast": fast} {
		t.Run(name, func(t *testing.T) {
			_, c, prefix := plane.use(t)
			ns := prefix[len(prefix)-5:] + "-" + name
			namespace := c.Add(kit.Namespace(ns))
			pod := kit.Held(kit.BoundPod(ns, "pod"))
			pod.Spec.NodeName, pod.Spec.TerminationGracePeriodSeconds = "", new(int64)
			c.Add(pod)
			plain := []client.Object{
				c.Add(kit.ConfigMap(ns, "plain")), c.Add(kit.Custom("Widget", ns, "custom")),
				c.Add(&corev1.Service{ObjectMeta: kit.Meta(ns, "service"), Spec: corev1.ServiceSpec{ClusterIP: corev1.ClusterIPNone}}),
			}
			outside := c.Add(kit.Custom("Gadget", "", ns), namespace)

			c.Remove(namespace)
			c.AwaitTerminating(pod)
			if c.Cascade(prefix); podsFirst {
				c.WantPresent(plain...)
			} else {
				c.AwaitGone(plain...)
			}
			c.WantPresent(namespace)
			c.Release(pod)
			c.AwaitGone(namespace, outside)
			c.WantGone(append(plain, pod)...)
		})
	}
}

func TestFastDeletionHonoursFinalizers(t *testing.T) {
	env, c, prefix := fast.use(t)
	ns := prefix + "x"
	namespace := kit.Namespace(ns)
	namespace.Spec.Finalizers = []corev1.FinalizerName{kit.Finalizer}
	c.Add(namespace)
	held, claim, pod := c.Add(kit.Held(kit.ConfigMap(ns, "held"))), c.Add(kit.Claim(ns, "data")), c.Add(kit.BoundPod(ns, "db", "data"))
	c.Remove(namespace)
	c.AwaitGone(pod, claim)
	logged.AwaitLine(t, "FastNamespaceDeletion: deleted", "pods "+ns+"/db")
	c.AwaitTerminating(held)
	wantStuck(t, env, namespace, `/held: finalizer "example.com/cleanup" remains`)
	c.Release(held)
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(namespace) && slices.Equal(namespace.Spec.Finalizers, []corev1.FinalizerName{kit.Finalizer}), "got %v", namespace.Spec)
	})
	wantStuck(t, env, namespace, "remains in its spec")
}

func TestFinishPodDeletionHonoursFinalizers(t *testing.T) {
	_, c, ns := fast.use(t)
	running, deleted, held := c.Add(kit.BoundPod(ns, "running")), c.Add(kit.BoundPod(ns, "deleted")), kit.Held(kit.BoundPod(ns, "held"))
	c.Remove(c.Add(held))
	c.Remove(deleted)
	c.AwaitGone(deleted)
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(held) && *held.DeletionGracePeriodSeconds == 0, "the held pod still has its grace period")
	})
	c.Release(held)
	c.AwaitGone(held)
	c.WantPresent(running)
}

func wantNoConfigMaps(t *testing.T, c kit.Client, ns string) {
	t.Helper()
	var list corev1.ConfigMapList
	kit.Must(t, c.List(t.Context(), &list, client.InNamespace(ns)))
	if len(list.Items) > 0 {
		t.Errorf("%d objects, such as %s, survived their namespace", len(list.Items), list.Items[0].Name)
	}
}

func TestNothingSurvivesRacingWriters(t *testing.T) {
	_, c, prefix := fast.use(t)
	ns := prefix + "x"
	for round := range 8 {
		namespace := c.Add(kit.Namespace(ns))
		var writers, writing sync.WaitGroup
		for writer := range 4 {
			writers.Add(1)
			writing.Add(1)
			go func() {
				defer writers.Done()
				started := sync.OnceFunc(writing.Done)
				defer started()
				for i := 0; i < 1000 && c.Create(t.Context(), kit.ConfigMap(ns, fmt.Sprint("o-", round, "-", writer, "-", i))) == nil; i++ {
					started()
				}
			}()
		}
		writing.Wait()
		c.Remove(namespace)
		c.AwaitGone(namespace)
		writers.Wait()
		wantNoConfigMaps(t, c, ns)
	}
}

// The API server admits the create, and a webhook then holds it while the namespace is deleted.
func TestNothingSurvivesASlowCreate(t *testing.T) {
	env, c, prefix := fast.use(t)
	ns := prefix + "x"
	namespace := c.Add(kit.Namespace(ns))
	admitted, release, created := make(chan struct{}), make(chan struct{}), make(chan error)
	admit(t, c, ns, func(admission.Request) admission.Response {
		close(admitted)
		<-release
		return admission.Allowed("")
	})
	go func() { created <- c.Create(t.Context(), kit.ConfigMap(ns, "slow")) }()
	<-admitted
	c.Remove(namespace)
	early := env.WaitForDeletion(kit.Within(t, time.Second), namespace)
	close(release)
	kit.Must(t, <-created)
	kit.WantError(t, early, "still terminating")
	c.AwaitGone(namespace)
	wantNoConfigMaps(t, c, ns)
}

func TestNoNamespaceIsFinalizedWhileAKindCannotBeListed(t *testing.T) {
	kit.Setenv(t, "KCM_FAST_NAMESPACE_DELETION=TRUE", "KCM_FINISH_POD_DELETION=0")
	env := &kcmenv.Environment{FinishPodDeletion: true}
	c := start(t, env)
	pod, service := c.Add(kit.BoundPod("default", "kept")), c.Add(deadAPIService())
	c.Remove(pod)
	unknown := kit.Custom("Any", "default", "any")
	unknown.SetAPIVersion("dead.example.com/v1")
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(env.WaitForDeletion(t.Context(), unknown)), "APIService v1.dead.example.com is unavailable")
	})

	namespace := c.Add(kit.Namespace("unlistable"))
	content := c.Add(kit.ConfigMap("unlistable", "content"))
	// With no collector to end it, only deleting again gets past a foreground delete.
	kit.Must(t, env.ControllerManager.PauseGC())
	c.Remove(content, foreground)
	c.Remove(namespace)
	logged.AwaitLine(t, "FastNamespaceDeletion: deleted", "unlistable/content")
	c.WantGone(content)
	kit.WantError(t, env.WaitForDeletion(kit.Within(t, time.Second), namespace), "APIService v1.dead.example.com: unavailable", "absent")
	c.Remove(service)
	c.AwaitGone(namespace)
	c.WantPresent(pod)
}
