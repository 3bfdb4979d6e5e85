package kcmenv_test

import (
	"errors"
	"fmt"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// wantLogged does not wait, because the point is that the lines are there already.
func wantLogged(t *testing.T, count int, parts ...string) {
	t.Helper()
	if got := logged.Lines(parts...); len(got) != count {
		t.Errorf("got %d lines with %q, want %d:\n%s", len(got), parts, count, strings.Join(logged.Lines(parts[0]), "\n"))
	}
}

// raceToNotFound asks without a pause, so as to come between a deletion and its audit event.
func raceToNotFound(t *testing.T, c kit.Client, object client.Object) (err error) {
	for ctx := kit.Within(t, time.Minute); err == nil; {
		err = c.Get(ctx, client.ObjectKeyFromObject(object), object.DeepCopyObject().(client.Object))
	}
	return err
}

func TestNotFoundIsExplainedBeforeItReturns(t *testing.T) {
	env, c, ns := stock.use(t)
	quietPolls := 0
	for i := range 50 {
		owner := c.Add(kit.ConfigMap(ns, fmt.Sprint("owner-", i)))
		child := c.Add(kit.ConfigMap(ns, fmt.Sprint("child-", i)), owner)
		c.Remove(owner)
		err := raceToNotFound(t, c, child)
		wantLogged(t, 1, ns+"/"+child.GetName()+`"`, "NotFound, because the garbage collector has deleted", string(owner.GetUID()))

		// A poll gets only a few explanations, and a client that kcmenv has not wrapped gets the same error.
		plain, _ := clientcmd.RESTConfigFromKubeConfig(env.KubeConfig)
		if want := raceToNotFound(t, kit.NewClient(t, plain), child); !reflect.DeepEqual(err, want) || !apierrors.IsNotFound(err) {
			t.Fatalf("got the error %#v, want %#v", err, want)
		}
		for range 5 {
			c.WantGone(child, owner)
		}
		// A test that begins meanwhile, on the same cluster, starts the count again.
		if lines := logged.Lines(ns+"/"+child.GetName()+`"`, "NotFound"); len(lines) < 3 {
			t.Errorf("got %q, want the first three misses explained", lines)
		} else if len(lines) == 3 {
			quietPolls++
		}
	}
	if quietPolls == 0 {
		t.Error("every miss of a poll was logged")
	}

	// What the test has deleted itself needs no explanation, even under a name that was once collected.
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	first := c.Add(kit.ConfigMap(ns, "reborn"), owner)
	kit.Must(t, env.DeleteAndWait(t.Context(), owner))
	c.Remove(c.Add(kit.ConfigMap(ns, "reborn")))
	c.WantGone(first)
	wantLogged(t, 0, ns+"/reborn", "NotFound")
	wantLogged(t, 0, ns+"/owner", "NotFound")
	wantLogged(t, 0, ns, `"cure"`)
}

func TestNotFoundIsExplainedBeforeItReturnsToAnyUser(t *testing.T) {
	env, c, ns := stock.use(t)
	added, err := env.AddUser(kcmenv.User{Name: "added", Groups: []string{"system:masters"}}, nil)
	kit.Must(t, err)
	account := operator(t, env, ns, grant(t, "role", `{apiGroups: [""], resources: [configmaps], verbs: [get]}`))
	for user, as := range map[string]kit.Client{"added": kit.NewClient(t, added.Config()), "account": kit.NewClient(t, account)} {
		for i := range 5 {
			owner := c.Add(kit.ConfigMap(ns, fmt.Sprint("owner-", user, i)))
			child := c.Add(kit.ConfigMap(ns, fmt.Sprint("child-", user, i)), owner)
			c.Remove(owner)
			kit.WantError(t, raceToNotFound(t, as, child), "not found")
			wantLogged(t, 1, ns+"/"+child.GetName()+`"`, "NotFound, because the garbage collector has deleted")
		}
	}
}

func TestNotFoundIsExplainedForEveryController(t *testing.T) {
	t.Parallel()
	for actor, plane := range map[string]*shared{"the namespace controller": stock, "FastNamespaceDeletion": fast} {
		t.Run(actor, func(t *testing.T) {
			_, c, prefix := plane.use(t)
			namespace := c.Add(kit.Namespace(prefix[len(prefix)-5:] + "-missed"))
			content := c.Add(kit.ConfigMap(namespace.GetName(), "content"))
			event := c.Add(&corev1.Event{ObjectMeta: kit.Meta(namespace.GetName(), "noise"), InvolvedObject: corev1.ObjectReference{Namespace: namespace.GetName()}})
			c.Remove(namespace)
			kit.WantError(t, raceToNotFound(t, c, content), "not found")
			wantLogged(t, 1, namespace.GetName()+"/content", "NotFound, because "+actor+" has deleted", "is being deleted")

			c.AwaitGone(event, namespace)
			dir := t.TempDir()
			kit.Must(t, plane.env.ExportLogs(dir))
			kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), namespace.GetName()+"/noise: deleted")
			wantLogged(t, 0, namespace.GetName()+"/noise")
		})
	}
	t.Run("others", func(t *testing.T) {
		_, c, ns := presets.use(t)
		web := c.Add(deployment(ns))
		var pods corev1.PodList
		kit.Eventually(t, func() error {
			return errors.Join(c.List(t.Context(), &pods, client.InNamespace(ns)), kit.Unless(len(pods.Items) > 0, "no pod yet"))
		})
		kit.Must(t, c.Patch(t.Context(), web, client.RawPatch(types.MergePatchType, []byte(`{"spec":{"replicas":0}}`))))
		kit.WantError(t, raceToNotFound(t, c, &pods.Items[0]), "not found")
		wantLogged(t, 1, ns+"/"+pods.Items[0].Name)
		wantLogged(t, 1, ns+"/"+pods.Items[0].Name, "replicaset-controller has deleted", "no longer needs it")

		claim := c.Add(kit.Claim(ns, "data"))
		c.Remove(claim)
		kit.WantError(t, raceToNotFound(t, c, claim), "not found")
		wantLogged(t, 1, ns+"/data", "pvc-protection-controller has let this object go")
	})
}

func TestOwnersThatAreMissingInDifferentWays(t *testing.T) {
	env, c, ns := stock.use(t)
	other := kcmtest.Namespace(t, env)
	collect := func(name string, owner metav1.OwnerReference) {
		child := kit.ConfigMap(ns, name)
		child.OwnerReferences = []metav1.OwnerReference{owner}
		kit.WantError(t, raceToNotFound(t, c, c.Add(child)), "not found")
	}

	owner := c.Add(kit.Custom("Widget", ns, "owner"))
	for name, uid := range map[string]types.UID{"typed": "1234", "generated": uuid.NewUUID()} {
		invented := c.Reference(owner)
		invented.UID = uid
		collect(name, invented)
		wantLogged(t, 1, ns+"/"+name, string(uid)+") never existed", "create a real owner", "KCM_CONTROLLERS=none")
	}

	c.Remove(owner)
	collect("late", c.Reference(owner))
	wantLogged(t, 1, ns+"/late", "garbage collector: deleted", "does not exist")
	wantLogged(t, 0, ns+"/late", `"cure"`)

	collect("across", c.Reference(c.Add(kit.Custom("Widget", other, "elsewhere"))))
	wantLogged(t, 1, ns+"/across", "garbage collector: deleted", "is in another namespace, "+other)
	wantLogged(t, 1, ns+"/across", `"cure"="put both objects in one namespace`)
	wantLogged(t, 0, ns+"/across", "exist")
}

func TestHabitsOfCleaningUpByHand(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	c.Cascade(ns)
	kit.Must(t, env.DeleteAndWait(t.Context(), owner, client.PropagationPolicy(foreground)))
	for range 2 {
		kit.WantError(t, c.Delete(t.Context(), child), "not found")
		wantLogged(t, 1, ns+"/child", "had already deleted it", "do not delete dependents by hand")
		kit.WantError(t, c.Patch(t.Context(), owner, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`))), "not found")
		wantLogged(t, 1, ns+"/owner:", `already removed its finalizer \"foregroundDeletion\"`, "replace it with a wait", "PauseGC")
	}

	// With a second finalizer the owner is still there, and the helper loses with a conflict.
	held := c.Add(kit.Held(kit.ConfigMap(ns, "held")))
	blocker := c.Add(kit.Held(kit.ConfigMap(ns, "blocker")), held)
	c.Cascade(ns)
	c.Remove(held, foreground)
	c.AwaitTerminating(held)
	stale := held.DeepCopyObject().(client.Object)
	c.Release(blocker)
	logged.AwaitLine(t, ns+"/held", "finalizer removed")
	stale.SetFinalizers([]string{kit.Finalizer})
	kit.WantError(t, c.Update(t.Context(), stale), "has been modified")
	wantLogged(t, 1, ns+"/held:", "replace it with a wait")
	c.Release(held)
	c.WantGone(held)
	wantLogged(t, 0, ns+"/held", "NotFound")
}

func TestASuccessorOfTheSameName(t *testing.T) {
	env, c := spare.take(t)
	// All clusters share the log, so the names must be new each time that the test runs.
	ns := c.Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "successor-"}}).GetName()
	owner := c.Add(kit.ConfigMap(ns, "reused"))
	child := c.Add(kit.ConfigMap(ns, "of-the-reused"), owner)
	kit.Must(t, env.ControllerManager.PauseGC())
	c.Remove(owner)
	successor := c.Add(kit.ConfigMap(ns, "reused"))
	kit.Must(t, env.ControllerManager.ResumeGC(t.Context()))
	kit.WantError(t, raceToNotFound(t, c, child), "not found")
	wantLogged(t, 1, ns+"/of-the-reused", string(owner.GetUID()), "a successor of the same name", `"cure"="before reusing the name`, "DeleteAndWait")

	// A test that waits before it reuses the name is told nothing, unless it then asks for the old child.
	child = c.Add(kit.ConfigMap(ns, "of-the-successor"), successor)
	kit.Must(t, env.DeleteAndWait(t.Context(), successor))
	wantLogged(t, 1, ns+"/of-the-successor", "garbage collector: deleted")
	c.Add(kit.ConfigMap(ns, "reused"))
	c.WantGone(child)
	wantLogged(t, 0, ns+"/of-the-successor", `"cure"`)
	wantLogged(t, 1, ns+"/of-the-successor", "NotFound", `"if unexpected"="a successor of the same name`)

	// Nor is one that reuses a name at once, but never looks at the old child.
	web := c.Add(kit.ConfigMap(ns, "self-healing"))
	child = c.Add(kit.ConfigMap(ns, "of-the-self-healing"), web)
	kit.Must(t, env.ControllerManager.PauseGC())
	c.Remove(web)
	c.Add(kit.ConfigMap(ns, "self-healing"))
	kit.Must(t, errors.Join(env.ControllerManager.ResumeGC(t.Context()), env.WaitForDeletion(t.Context(), child)))
	wantLogged(t, 1, ns+"/of-the-self-healing")
}
