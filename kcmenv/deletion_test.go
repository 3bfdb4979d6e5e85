package kcmenv_test

import (
	"path/filepath"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const (
	background = metav1.DeletePropagationBackground
	foreground = metav1.DeletePropagationForeground
	orphan     = metav1.DeletePropagationOrphan
)

func TestPropagation(t *testing.T) {
	t.Parallel()
	for name, newOwner := range map[string]func(ns string) client.Object{
		"custom":           func(ns string) client.Object { return kit.Custom("Widget", ns, "owner") },
		"built-in":         func(ns string) client.Object { return &corev1.Secret{ObjectMeta: kit.Meta(ns, "owner")} },
		"cluster custom":   func(ns string) client.Object { return kit.Custom("Gadget", "", ns) },
		"cluster built-in": func(ns string) client.Object { return &rbacv1.ClusterRole{ObjectMeta: kit.Meta("", ns)} },
	} {
		t.Run(name, func(t *testing.T) {
			_, c, ns := stock.use(t)
			checkPropagation(t, c, func() client.Object { return newOwner(ns) }, func(name string) client.Object { return kit.Custom("Widget", ns, name) })
		})
	}
}

// checkPropagation deletes an owner under each policy in turn.
func checkPropagation(t *testing.T, c kit.Client, newOwner func() client.Object, newChild func(name string) client.Object) {
	t.Helper()
	owner := c.Add(newOwner())
	orphaned := c.Add(newChild("orphaned"), owner)
	c.Cascade("default")
	c.Remove(owner, orphan)
	c.AwaitGone(owner)
	if !c.Exists(orphaned) || len(orphaned.GetOwnerReferences()) > 0 {
		t.Errorf("orphan: the child should remain without owners, but is %v", orphaned)
	}

	owner = c.Add(newOwner())
	held := c.Add(kit.Held(newChild("held")), owner)
	c.Cascade("default")
	c.Remove(owner, foreground)
	c.AwaitTerminating(held)
	c.Cascade("default")
	c.WantPresent(owner, held)
	c.Release(held)
	c.AwaitGone(held, owner)

	owner = c.Add(newOwner())
	child := c.Add(newChild("child"), owner)
	grandchild := c.Add(newChild("grandchild"), child)
	c.Remove(owner, background)
	c.AwaitGone(owner, child, grandchild)
	c.WantPresent(orphaned)
}

func TestNamespaceGoesWithItsContentsAndItsNameIsReusable(t *testing.T) {
	_, c, prefix := stock.use(t)
	namespace := c.Add(kit.Namespace(prefix + "x"))
	name := namespace.GetName()
	contents := []client.Object{c.Add(kit.ConfigMap(name, "a")), c.Add(kit.Custom("Widget", name, "b"))}
	c.Remove(namespace)
	c.AwaitGone(namespace)
	c.Add(kit.Namespace(name))
	c.WantGone(contents...)
	c.Add(kit.ConfigMap(name, "a"))

	logged.AwaitLine(t, "namespace controller: deleted", "configmaps "+name+"/a", "namespace "+name+" is being deleted")
	logged.AwaitLine(t, "namespace controller: deleted", "widgets."+kit.Group+" "+name+"/b")
	logged.AwaitLine(t, "namespace controller: finalizer removed", "namespaces "+name)
}

func TestClaimGoesOnceNoScheduledPodUsesIt(t *testing.T) {
	_, c, ns := stock.use(t)
	used, pod := c.Add(kit.Claim(ns, "used")), c.Add(kit.BoundPod(ns, "db", "used"))
	unused := c.Add(kit.Claim(ns, "unused"))
	c.Remove(used)
	c.Remove(unused)
	c.AwaitGone(unused)
	c.AwaitTerminating(used)
	kit.Must(t, c.Delete(t.Context(), pod, client.GracePeriodSeconds(0)))
	c.AwaitGone(used)
}

func podTemplate(name string) (*metav1.LabelSelector, corev1.PodTemplateSpec) {
	labels := map[string]string{"app": name}
	return &metav1.LabelSelector{MatchLabels: labels}, corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: labels},
		Spec:       corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: "none"}}},
	}
}

func deployment(ns string) *appsv1.Deployment {
	selector, template := podTemplate("web")
	return &appsv1.Deployment{ObjectMeta: kit.Meta(ns, "web"), Spec: appsv1.DeploymentSpec{Replicas: ptr.To[int32](2), Selector: selector, Template: template}}
}

func TestNoOtherControllerRunsByDefault(t *testing.T) {
	env, c, ns := stock.use(t)
	web := deployment(ns)
	c.Add(web)
	web.Status = appsv1.DeploymentStatus{Replicas: 2, ReadyReplicas: 2}
	kit.Must(t, c.Status().Update(t.Context(), web))
	c.Cascade(ns)

	var replicaSets appsv1.ReplicaSetList
	kit.Must(t, c.List(t.Context(), &replicaSets, client.InNamespace(ns)))
	if c.Exists(web); len(replicaSets.Items) > 0 || web.Status.ReadyReplicas != 2 {
		t.Errorf("got %d ReplicaSets and the status %+v, want none and the one written", len(replicaSets.Items), web.Status)
	}
	c.WantGone(&corev1.ServiceAccount{ObjectMeta: kit.Meta(ns, "default")})
	for _, want := range []string{"garbage-collector-controller ", "namespace-controller,persistentvolumeclaim-protection-controller "} {
		if got := kit.Processes(t, runDir(env), "--controllers="+want, "--secure-port=0", "--leader-elect=false"); len(got) != 1 {
			t.Errorf("got %v, want one process with the controllers %s", got, want)
		}
	}
}

// This is the control for the tests above, and covers the explanations of controllers that are off.
func TestDeletionsStayStuckWithoutControllers(t *testing.T) {
	store := filepath.Join(t.TempDir(), "store")
	kit.Setenv(t, "KCM_CONTROLLERS=none", "KCM_NODES=0", "KCM_BIN_DIR="+store, "KUBEBUILDER_ASSETS="+envtestAssets(t))
	env := &kcmenv.Environment{Nodes: 3}
	c := start(t, env)
	c.WantGone(node("node-1"), defaultClass())
	kit.WantError(t, env.SetPodState(t.Context(), kit.Namespace("default"), kcmenv.PodReady), "no simulated nodes", "KCM_NODES")
	kit.WantError(t, env.SetNodeReady(t.Context(), "node-1", false), "no simulated nodes", "KCM_NODES")
	if processes, fetched := kit.Processes(t, runDir(env), "--kubeconfig"), kit.Entries(t, store); len(processes)+len(fetched) > 0 {
		t.Errorf("started %v and fetched %v, want neither", processes, fetched)
	}
	owner, waiting := c.Add(kit.ConfigMap("default", "owner")), c.Add(kit.ConfigMap("default", "waiting"))
	child, claim, namespace := c.Add(kit.ConfigMap("default", "child"), owner), c.Add(kit.Claim("default", "data")), c.Add(kit.Namespace("shop"))
	c.Remove(owner)
	c.Remove(waiting, foreground)
	c.Remove(claim)
	c.Remove(namespace)

	// Longer than the namespace controller's delay.
	kit.WantError(t, env.WaitForDeletion(kit.Within(t, 6*time.Second), child, waiting, claim, namespace),
		"ConfigMap default/child: its owners are gone or going, but the garbage collector is off; add +gc to KCM_CONTROLLERS",
		`ConfigMap default/waiting: finalizer "foregroundDeletion" remains, but the garbage collector is off`,
		`PersistentVolumeClaim default/data: finalizer "kubernetes.io/pvc-protection" remains`, "add +pvc-protection to KCM_CONTROLLERS",
		"Namespace shop: the namespace controller is off; add +namespace to KCM_CONTROLLERS")
	c.WantPresent(child, waiting, claim, namespace)
	kit.WantError(t, env.ControllerManager.PauseGC(), "no controller manager is running")
}
