package kcmtest_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// fail ends a test as a failure, and returns what it printed.
func (u *usersTest) fail() string {
	u.failed = true
	u.end()
	return u.output.String()
}

func wantNone(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q should not be in:\n%s", part, text)
		}
	}
}

func wantOnceInOrder(t *testing.T, text string, parts ...string) {
	t.Helper()
	for i, part := range parts {
		if strings.Count(text, part) != 1 || i > 0 && strings.Index(text, part) < strings.Index(text, parts[i-1]) {
			t.Fatalf("want %q once, and in the order %q, in:\n%s", part, parts, text)
		}
	}
}

// wantOnce is for entries whose order depends on how long ago they happened.
func wantOnce(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		wantOnceInOrder(t, text, part)
	}
}

func addPendingPods(t *testing.T, c kit.Client, ns string, count int) {
	labels := map[string]string{"app": "web"}
	web := &appsv1.Deployment{ObjectMeta: kit.Meta(ns, "web"), Spec: appsv1.DeploymentSpec{
		Replicas: ptr.To(int32(count)), Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}}},
	}}
	c.Add(web)
	// This status is the controllers' last write, so none of theirs falls into a later test.
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(web) && int(web.Status.Replicas) == count, "the pods are not there yet")
	})
}

// makeTrouble has count of everything happen in a namespace, and returns a function that frees what is stuck.
func makeTrouble(t *testing.T, c kit.Client, ns string, count int) (free func()) {
	account, err := shared.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: ns, Name: "powerless"})
	kit.Must(t, err)
	powerless, owner := kit.NewClient(t, account), c.Add(kit.ConfigMap(ns, "owner"))
	var held, fixtures []client.Object
	for i := range count {
		name := fmt.Sprint("-", i)
		kit.WantError(t, powerless.Delete(t.Context(), &corev1.Secret{ObjectMeta: kit.Meta(ns, "secret"+name)}), "forbidden")
		fixture := kit.ConfigMap(ns, "fixture"+name)
		fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "invented", UID: "1234"}}
		fixtures, held = append(fixtures, c.Add(fixture)), append(held, c.Add(kit.Held(kit.ConfigMap(ns, "held"+name))))
		c.Remove(held[i])
		c.Add(kit.ConfigMap(ns, "child"+name), owner)
		c.Add(&corev1.Event{
			ObjectMeta: kit.Meta(ns, "event"+name), Type: corev1.EventTypeWarning, Reason: "Wobbly", Message: "it wobbles",
			InvolvedObject: corev1.ObjectReference{Kind: "Widget", Namespace: ns, Name: "widget" + name},
		})
	}
	addPendingPods(t, c, ns, count)
	kit.Must(t, errors.Join(shared.DeleteAndWait(t.Context(), owner), shared.WaitForDeletion(t.Context(), fixtures...)))
	return func() {
		for _, object := range held {
			c.Release(object)
		}
	}
}

func TestAReportHasWhatHappenedDuringItsTestAndNothingElse(t *testing.T) {
	c := useShared(t)
	c.Add(kit.Namespace("earlier"))
	c.Add(kit.Namespace("by-hand"))
	defer makeTrouble(t, c, "earlier", 1)()

	// The namespace controller gets to this five seconds later.
	swept := c.Add(kit.Namespace("earlier-swept"))
	c.Add(kit.ConfigMap("earlier-swept", "content"))
	c.Remove(swept)

	failing, sibling := &usersTest{name: "Test/failing"}, &usersTest{name: "Test/sibling"}
	kcmtest.ReportOnFailure(failing, shared)
	kcmtest.ReportOnFailure(sibling, shared)
	siblings := kcmtest.Namespace(sibling, shared)
	freeSibling := makeTrouble(t, c, siblings, 1)
	account, err := shared.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: siblings, Name: "curious"})
	kit.Must(t, err)
	kit.WantError(t, kit.NewClient(t, account).List(t.Context(), &corev1.NodeList{}), "forbidden")
	c.AwaitGone(swept)
	defer makeTrouble(t, c, "by-hand", 1)()

	report := failing.fail()
	wantOnce(t, report, `powerless may not delete secrets "secret-0"`, "Pending", "Deployment by-hand/web: 0 of 1 replicas are ready")
	wantOnceInOrder(t, report,
		"by-hand/fixture-0", "create a real owner", `by-hand/held-0: finalizer "example.com/cleanup" remains`, "Widget by-hand/widget-0: Wobbly: it wobbles", "by-hand/child-0: deleted: owner ConfigMap owner")
	wantNone(t, report, "earlier", "sibling", "etcd", "kube-apiserver")

	freeSibling()
	if sibling.end(); sibling.output.Len() > 0 {
		t.Errorf("a test that passed printed:\n%s", &sibling.output)
	}
}

func TestCustomKindsWithBuiltInNamesAreReportedToTheirOwnTest(t *testing.T) {
	c, u, other := useShared(t), &usersTest{name: "namesakes"}, &usersTest{name: "other"}
	c.Add(kit.CRD("Namespace"))
	c.Add(kit.CRD("Event"))
	kcmtest.ReportOnFailure(other, shared)
	ns := kcmtest.Namespace(u, shared)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	c.Add(kit.Custom("Namespace", ns, "child"), owner)
	c.Add(kit.Custom("Event", ns, "child"), owner)
	kit.Must(t, shared.DeleteAndWait(t.Context(), owner))
	held := c.Add(kit.Held(kit.Custom("Namespace", ns, "held")))
	c.Remove(held)

	wantNone(t, other.fail(), ns+"/held", ns+"/child")
	c.Release(held)
	kit.WantText(t, u.fail(), "namespaces."+kit.Group+" "+ns+"/child: deleted", "events."+kit.Group+" "+ns+"/child: deleted")
}

func TestAReportIsShortHoweverMuchHappened(t *testing.T) {
	c, u := useShared(t), &usersTest{name: "crowded"}
	kcmtest.ReportOnFailure(u, shared)
	c.Add(kit.Namespace("crowded"))
	defer makeTrouble(t, c, "crowded", 30)()
	report := u.fail()
	kit.WantText(t, report, "never existed", "may not delete", "is its controller running?\n  and 24 more objects", "and 29 more: Pending", "Wobbly", "deleted: owner")
	if lines := strings.Count(report, "\n"); lines >= 40 {
		t.Errorf("the report has %d lines:\n%s", lines, report)
	}
}

func TestNothingIsPrintedTwice(t *testing.T) {
	c := useShared(t)
	account, err := shared.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "default", Name: "blind"})
	kit.Must(t, err)
	parent := &usersTest{name: "Twice"}
	kcmtest.ReportOnFailure(parent, shared)
	// The second round shows that a later test is told again.
	for _, name := range []string{"Twice/first", "Twice/second"} {
		u := &usersTest{name: name}
		kcmtest.ReportOnFailure(u, shared)
		ns, empty := kcmtest.Namespace(u, shared), kcmtest.Namespace(u, shared)
		free := makeTrouble(t, c, ns, 1)
		kit.WantError(t, kit.NewClient(t, account).List(t.Context(), &corev1.NodeList{}), "forbidden")
		u.deadline = time.Now().Add(10 * time.Second)
		output := u.fail()
		wantOnce(t, output, "blind may not list nodes", "never existed", "may not delete secrets", "held-0: finalizer", "Pending", "Wobbly", "child-0: deleted", "is still terminating")
		wantNone(t, output, "namespace "+empty+" is being deleted")
		free()
	}
	if output := parent.fail(); output != "" {
		t.Errorf("the parent repeats:\n%s", output)
	}
}

func TestTheLastNotFoundComesFirstWithItsHint(t *testing.T) {
	c, u := useShared(t), &usersTest{name: "hasty"}
	ns := kcmtest.Namespace(u, shared)
	addPendingPods(t, c, ns, 1)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	c.Remove(owner, metav1.DeletePropagationForeground)
	c.AwaitGone(owner)
	wantOnceInOrder(t, u.fail(), "What was asked for too late", ns+"/owner: a request to get it got NotFound", "PauseGC", "Pending")
}

func TestWhatATestLastAskedForComesFirst(t *testing.T) {
	c := useShared(t)
	for _, first := range []string{"web", "held"} {
		u := &usersTest{name: first}
		ns := c.Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "last-asked-"}}).GetName()
		kcmtest.ReportOnFailure(u, shared)
		objects := map[string]client.Object{"web": c.Add(kit.Pod(ns, "web")), "held": c.Add(kit.Held(kit.ConfigMap(ns, "held")))}
		c.Remove(objects["held"])
		c.WantPresent(objects[first])
		second := map[string]string{"web": "held", "held": "web"}[first]
		wantOnceInOrder(t, u.fail(), ns+"/"+first+":", ns+"/"+second+":")
		c.Release(objects["held"])
		c.Remove(objects["web"])
	}
}

func TestPendingPodsAreNamedWhenMadeEarlierOrAlreadyTornDown(t *testing.T) {
	c := useShared(t)
	c.Add(kit.Namespace("ordered"))
	addPendingPods(t, c, "ordered", 2)
	web := &appsv1.Deployment{ObjectMeta: kit.Meta("ordered", "web")}

	reading := &usersTest{name: "reading"}
	kcmtest.ReportOnFailure(reading, shared)
	c.WantPresent(web)
	kit.WantText(t, reading.fail(), "and 1 more: Pending", "Deployment ordered/web: 0 of 2")

	tidy := &usersTest{name: "tidy"}
	kcmtest.ReportOnFailure(tidy, shared)
	kit.Must(t, shared.DeleteAndWait(t.Context(), web))
	kit.WantText(t, tidy.fail(), "pods ordered/web-", "never started before it was deleted", "set Nodes")
}

func TestAReportOnAnExistingClusterKeepsToTheTestsNamespaces(t *testing.T) {
	c, u := useShared(t), &usersTest{name: "guest"}
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: shared.Config}
	kcmtest.Start(t, env)
	ns := kcmtest.Namespace(t, env)
	u.name = t.Name() + "/guest"
	kcmtest.ReportOnFailure(u, env)
	c.Add(kit.Namespace("other-team"))
	addPendingPods(t, c, "other-team", 1)
	addPendingPods(t, c, ns, 1)
	report := u.fail()
	kit.WantText(t, report, "Pod "+ns+"/web-", "Pending")
	wantNone(t, report, "other-team")
}

func TestProcessLogsAppearWhereTheyBearOnTheFailure(t *testing.T) {
	suite, env := &usersTest{name: "suite"}, &kcmenv.Environment{ControllerManager: kcmenv.ControllerManager{Controllers: []string{"+workloads"}}}
	c := kit.NewClient(t, kcmtest.Start(suite, env))
	defer suite.end()

	// PodSecurity refuses the pods, which only the controller's log and its Event tell.
	u := &usersTest{name: "refused"}
	kcmtest.ReportOnFailure(u, env)
	namespace := kit.Namespace("strict")
	namespace.Labels = map[string]string{"pod-security.kubernetes.io/enforce": "restricted"}
	c.Add(namespace)
	addPendingPods(t, c, "strict", 0)
	web := &appsv1.Deployment{ObjectMeta: kit.Meta("strict", "web")}
	kit.Must(t, c.Patch(t.Context(), web, client.RawPatch(types.MergePatchType, []byte(`{"spec":{"replicas":1}}`))))
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(web) && strings.Contains(fmt.Sprint(web.Status.Conditions), "PodSecurity"), "the pod has not been refused yet")
	})
	report := u.fail()
	kit.WantText(t, report, "ReplicaFailure is True", "\n  kube-controller-manager: E")
	wantNone(t, report, "etcd")

	u = &usersTest{name: "bereft"}
	kcmtest.ReportOnFailure(u, env)
	for pid := range kit.Processes(t, filepath.Dir(env.ControlPlane.APIServer.CertDir), "--controllers=garbage-collector") {
		collector, err := os.FindProcess(pid)
		kit.Must(t, errors.Join(err, collector.Kill()))
	}
	kit.Eventually(t, func() error { return kit.Lacks(fmt.Sprint(env.ControllerManager.ResumeGC(t.Context())), "exited") })
	wantOnceInOrder(t, u.fail(), "What broke in the cluster", "kube-controller-manager-gc exited (signal: killed)")
}

func TestReportWithNodesGivesWhatHoldsEachPod(t *testing.T) {
	u, env := &usersTest{name: "nodes"}, &kcmenv.Environment{Nodes: 1}
	c := kit.NewClient(t, kcmtest.Start(t, env))
	ns := kcmtest.Namespace(u, env)
	web, done, secretive := c.Add(kit.Deployment(ns, "web", 2)), c.Add(kit.Deployment(ns, "done", 1)), kit.Pod(ns, "secretive")
	kit.Mount(&secretive.Spec, "key", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "key"}})
	c.AwaitWarning(c.Add(secretive), "FailedMount")
	kit.Must(t, errors.Join(env.SetPodState(t.Context(), web, kcmenv.PodCrashing), env.WaitForReady(t.Context(), done), env.DeleteAndWait(t.Context(), done)))
	report := u.fail()
	kit.WantText(t, report, "and 1 more: Running; held in the state CrashLoopBackOff", "secretive: Pending; FailedMount: ", `secret "key" not found`)
	wantNone(t, report, "no scheduler", "delete the test's namespace", "RBAC")
}

func TestAReportShowsTheClusterAsItWasWhenTheTestFailed(t *testing.T) {
	env, c := useNodes(t)
	for name, tearDown := range map[string]func(pod, secret client.Object){
		"by a client": func(_, secret client.Object) { c.Remove(secret) },
		"by a helper": func(pod, _ client.Object) { kit.Must(t, env.DeleteAndWait(t.Context(), pod)) },
	} {
		u := &usersTest{name: name}
		ns := c.Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "as-it-was-"}}).GetName()
		kcmtest.ReportOnFailure(u, env)
		secret, pod := c.Add(&corev1.Secret{ObjectMeta: kit.Meta(ns, "password")}), kit.Pod(ns, "web")
		for _, name := range []string{"password", "misspelt"} {
			kit.Mount(&pod.Spec, name, corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: name}})
		}
		c.AwaitWarning(c.Add(pod), "FailedMount")
		u.failed = true
		tearDown(pod, secret)

		// A Go test can go on, and fail again.
		fixture := kit.ConfigMap(ns, "fixture")
		fixture.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "invented", UID: "1234"}}
		c.AwaitGone(c.Add(fixture))
		held := c.Add(kit.Held(kit.ConfigMap(ns, "held")))
		c.Remove(held)
		report := u.fail()
		wantOnceInOrder(t, report, "/web: Pending; FailedMount", "never existed", "What is stuck, after the first failure", "/held: finalizer")
		wantNone(t, report, `"password" not found`)
		c.Release(held)
		kit.Must(t, env.DeleteAndWait(t.Context(), pod))
	}
}
