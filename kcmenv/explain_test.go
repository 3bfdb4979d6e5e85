package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// wantStuck checks that WaitForDeletion explains an object with all of causes.
func wantStuck(t *testing.T, env *kcmenv.Environment, object client.Object, causes ...string) {
	t.Helper()
	wantExplanation(t, env, object, func(explanation string) error { return kit.Lacks(explanation, causes...) })
}

// wantExplanation checks WaitForDeletion's first explanation of an object. It asks again only
// if that explanation says that its own time ran out, which can happen on a busy machine.
func wantExplanation(t *testing.T, env *kcmenv.Environment, object client.Object, check func(explanation string) error) {
	t.Helper()
	var wrong error
	kit.Eventually(t, func() error {
		err := env.WaitForDeletion(kit.Within(t, 100*time.Millisecond), object)
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v, want a time-out", err)
		}
		explanation := err.Error()
		if wrong = check(explanation); strings.Contains(explanation, "too slow") || strings.Contains(explanation, context.DeadlineExceeded.Error()) {
			return wrong
		}
		return nil
	})
	if wrong != nil {
		t.Error(wrong)
	}
}

func TestWaitForDeletionTakesAnyFormOfObject(t *testing.T) {
	env, c, ns := stock.use(t)
	typed, custom := c.Add(kit.ConfigMap(ns, "typed")), c.Add(kit.Custom("Widget", ns, "custom"))
	partial := &metav1.PartialObjectMetadata{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "ConfigMap"}, ObjectMeta: kit.Meta(ns, "typed")}
	for _, object := range []client.Object{typed, custom, partial} {
		wantStuck(t, env, object, `"`+ns+"/"+object.GetName()+`" still exists after`, "nobody has deleted it")
	}
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	if err := env.WaitForDeletion(cancelled, typed); !errors.Is(err, context.Canceled) || kit.Lacks(err.Error(), "nobody has deleted it") != nil {
		t.Errorf("got %v, want the cancellation, explained", err)
	}
	c.Remove(typed)
	c.Remove(custom)
	kit.Must(t, env.WaitForDeletion(t.Context(), typed, custom, partial))

	c.Add(kit.ConfigMap(ns, "typed"))
	kit.Must(t, env.WaitForDeletion(t.Context(), typed))

	type unregistered struct{ corev1.ConfigMap }
	for want, object := range map[string]client.Object{
		"is nil":           (*corev1.Pod)(nil),
		"has no name":      kit.ConfigMap(ns, ""),
		"has no namespace": kit.ConfigMap("", "typed"),
		"serves no kind":   kit.Custom("Wigdet", ns, "custom"),
		"Scheme":           &unregistered{},
	} {
		kit.WantError(t, env.WaitForDeletion(t.Context(), object), want)
	}
}

func TestExplainsNamespace(t *testing.T) {
	env, c, prefix := stock.use(t)
	ns := prefix + "x"
	namespace := c.Add(kit.Namespace(ns))
	held := []client.Object{c.Add(kit.Held(kit.Custom("Widget", ns, "cart"))), c.Add(kit.Claim(ns, "data")), c.Add(kit.BoundPod(ns, "db-0", "data"))}
	c.Remove(namespace)
	// From 1.33, nothing else is deleted while the pod remains.
	if c.AwaitTerminating(held[2]); realMinor(t) < 33 {
		c.AwaitTerminating(held...)
	}
	wantStuck(t, env, namespace,
		`namespace "`+ns+`" is still terminating after `,
		"\n  Widget "+ns+`/cart: finalizer "example.com/cleanup" remains`,
		"\n  Pod "+ns+`/db-0: bound to node "n1", and no kubelet will confirm its deletion; set FinishPodDeletion`,
		"\n  PersistentVolumeClaim "+ns+"/data: in use by Pod db-0")
	c.WantPresent(held...)
}

func TestExplainsBuiltInFinalizer(t *testing.T) {
	env, c, ns := stock.use(t)
	volume := c.Add(hostVolume(ns))
	c.Remove(volume)
	wantStuck(t, env, volume, `finalizer "kubernetes.io/pv-protection" remains`, "add +pv-protection to KCM_CONTROLLERS")
}

func hostVolume(name string) *corev1.PersistentVolume {
	return &corev1.PersistentVolume{ObjectMeta: kit.Meta("", name), Spec: corev1.PersistentVolumeSpec{
		StorageClassName:       name,
		AccessModes:            []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Capacity:               corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")},
		PersistentVolumeSource: corev1.PersistentVolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/nowhere"}},
	}}
}

func TestExplainsDependents(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.Custom("Widget", ns, "owner"))
	first := c.Add(kit.Held(kit.ConfigMap(ns, "first")), owner)
	c.Cascade(ns)
	c.Remove(owner, foreground)
	c.AwaitTerminating(first)
	wantStuck(t, env, owner,
		`Widget `+ns+`/owner: finalizer "foregroundDeletion" remains, blocked by its dependent ConfigMap `+ns+"/first",
		`ConfigMap `+ns+`/first: finalizer "example.com/cleanup" remains; is its controller running?`)

	// An operator at fault: each child is replaced before the last has gone.
	c.AwaitTerminating(owner)
	kit.Eventually(t, func() error {
		return kit.Unless(time.Since(owner.GetDeletionTimestamp().Time) > time.Second, "timestamps count whole seconds")
	})
	second := c.Add(kit.Held(kit.ConfigMap(ns, "second")), owner)
	c.Cascade(ns)
	c.Release(first)
	wantStuck(t, env, owner, "ConfigMap "+ns+"/second, which was re-created after the deletion began")
	c.Release(second)
}

// addChain creates objects named link-0, link-1 and so on, each owned by the one before.
func addChain(c kit.Client, length int, object func(name string) client.Object) []client.Object {
	chain := []client.Object{c.Add(object("link-0"))}
	for i := 1; i < length; i++ {
		chain = append(chain, c.Add(object(fmt.Sprint("link-", i)), chain[i-1]))
	}
	return chain
}

func TestALongChainEndsAtItsCause(t *testing.T) {
	env, c, ns := stock.use(t)
	chain := addChain(c, 40, func(name string) client.Object { return kit.ConfigMap(ns, name) })
	last := c.Add(kit.Held(kit.ConfigMap(ns, "last")), chain[39])
	wantLines := func(object client.Object, end string) {
		t.Helper()
		wantExplanation(t, env, object, func(explanation string) error {
			lines := strings.Split(explanation, "\n")
			// Of the 40 links, two are shown at each end.
			return kit.Unless(len(lines) == 7 && lines[3] == "  and so on, through 36 more objects" && strings.Contains(lines[6], end), "got:\n%s", explanation)
		})
	}
	wantLines(last, "/link-0: nobody has deleted it")
	c.Cascade(ns)
	c.Remove(chain[0], foreground)
	c.AwaitTerminating(last)
	wantLines(chain[0], `/last: finalizer "example.com/cleanup" remains`)
	c.Release(last)
}

func TestALongChainIsNotReadLinkByLink(t *testing.T) {
	_, c, ns := stock.use(t)
	for resource, object := range map[string]func(name string) client.Object{
		"configmaps":   func(name string) client.Object { return kit.ConfigMap(ns, name) },
		"clusterroles": func(name string) client.Object { return &rbacv1.ClusterRole{ObjectMeta: kit.Meta("", ns+name)} },
	} {
		chain := addChain(c, 20, object)
		env, requests := startRecorded(t, stock.env.Config)
		wantStuck(t, env, c.Add(kit.ConfigMap(ns, "below-"+resource), chain[19]), "link-0: nobody has deleted it")
		if reads := requests.Lines("GET", "/"+resource+"/", "link-1?"); len(reads) > 0 {
			t.Errorf("the far end of the chain was read by name:\n%s", requests)
		}
		c.Remove(chain[0])
	}
}

func TestWhatIsLeftOutOfAnExplanationIsCounted(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	var held []client.Object
	for i := range 20 {
		held = append(held, c.Add(kit.Held(kit.ConfigMap(ns, fmt.Sprint("held-", i))), c.Add(kit.ConfigMap(ns, fmt.Sprint("child-", i)), owner)))
	}
	c.Cascade(ns)
	c.Remove(owner, foreground)
	c.AwaitTerminating(held...)
	// A branch takes three lines, so ten are shown, and ten of two objects each are not.
	wantStuck(t, env, owner, "is its controller running?\n  and 20 more objects")
	for _, object := range held {
		c.Release(object)
	}
}

func TestACycleOfOwnersIsACause(t *testing.T) {
	env, c, ns := stock.use(t)
	first := c.Add(kit.ConfigMap(ns, "first"))
	first.SetOwnerReferences([]metav1.OwnerReference{c.Reference(c.Add(kit.ConfigMap(ns, "second"), first))})
	kit.Must(t, c.Update(t.Context(), first))
	wantStuck(t, env, first, "they own each other in a cycle")
}

func TestAStuckFinalizerComesWithTheDenialsThatBearOnIt(t *testing.T) {
	// A refusal across the cluster bears on every test's objects.
	env, c := spare.take(t)
	const ns = "default"
	kit.WantError(t, kit.NewClient(t, operator(t, env, "earlier")).Get(t.Context(), client.ObjectKey{Namespace: ns, Name: "cart"}, kit.Custom("Widget", "", "")), "forbidden")
	widget, other := c.Add(kit.Held(kit.Custom("Widget", ns, "cart"))), c.Add(kit.Held(kit.Custom("Widget", ns, "other")))
	controller := kit.NewClient(t, operator(t, env, ns, grant(t, "role", `{apiGroups: ["*"], resources: [widgets], verbs: [get]}`)))
	bystander := kit.NewClient(t, operator(t, env, "elsewhere"))
	kit.WantError(t, controller.List(t.Context(), &corev1.PodList{}), "forbidden")
	controller.WantPresent(widget)
	c.Remove(widget)
	kit.WantError(t, bystander.List(t.Context(), &corev1.NodeList{}), "forbidden")
	kit.WantError(t, controller.Update(t.Context(), other), "forbidden")
	wantStuck(t, env, widget, "is its controller running?")

	kit.WantError(t, controller.Delete(t.Context(), kit.ConfigMap(ns, "leftover")), "forbidden")
	kit.WantError(t, controller.Update(t.Context(), widget), "forbidden")
	explanation := env.WaitForDeletion(kit.Within(t, 100*time.Millisecond), widget).Error()
	kit.WantText(t, explanation, `operator may not update widgets "cart"`, `operator may not delete configmaps "leftover"`, `verbs: ["update"]`)
	if strings.Count(explanation, "may not") != 2 || strings.Contains(explanation, "running?") {
		t.Errorf("want those two denials, and no doubt that the controller runs:\n%s", explanation)
	}
}

func TestExplainsOwners(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.Held(kit.ConfigMap(ns, "owner")))
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	wantStuck(t, env, child, "its owner ConfigMap "+ns+"/owner still exists", "/owner: nobody has deleted it")
	c.Remove(owner)
	wantStuck(t, env, child, "still exists, and is terminating", `/owner: finalizer "example.com/cleanup" remains`)

	global := c.Add(kit.Custom("Gadget", "", ns), owner)
	c.Release(owner)
	wantStuck(t, env, global, "can never be honoured: a cluster-scoped object cannot have a namespaced owner")

	stray := kit.ConfigMap(ns, "stray")
	stray.OwnerReferences = []metav1.OwnerReference{{APIVersion: "nowhere.example.com/v1", Kind: "Ghost", Name: "g", UID: "1"}}
	wantStuck(t, env, c.Add(stray), "can never be honoured: the API server serves no kind Ghost in nowhere.example.com/v1")
}

func TestExplainsAdmission(t *testing.T) {
	env, c, ns := stock.use(t)
	owner, waiting := c.Add(&corev1.Secret{ObjectMeta: kit.Meta(ns, "owner")}), c.Add(kit.ConfigMap(ns, "waiting"))
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	remove := admit(t, c, ns, func(request admission.Request) admission.Response {
		return admission.ValidationResponse(request.Name == "waiting" && request.Operation == "DELETE", "not today")
	}, admissionv1.Delete, admissionv1.Update)
	c.Remove(owner)
	c.Remove(waiting, foreground)
	wantStuck(t, env, child, "/child: deleting it fails: admission webhook", "not today")
	wantStuck(t, env, waiting, "/waiting: removing a finalizer fails: admission webhook", "not today")
	remove()
}

func TestExplainsAdmissionThatRefusesOnlyTheCollector(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(&corev1.Secret{ObjectMeta: kit.Meta(ns, "owner")})
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	remove := admit(t, c, ns, func(request admission.Request) admission.Response {
		return admission.ValidationResponse(request.UserInfo.Username != kube.CollectorUser, "no robots")
	}, admissionv1.Delete)
	c.Remove(owner)
	wantStuck(t, env, child, "/child: deleting it fails: admission webhook", "no robots")
	if lines := logged.Lines(ns + "/child"); len(lines) > 0 {
		t.Errorf("a dry run is in the deletion log: %v", lines)
	}
	remove()
}

func TestExplainsAdmissionThatRefusesToFinalize(t *testing.T) {
	env, c, prefix := stock.use(t)
	namespace := c.Add(kit.Namespace(prefix + "x"))
	hook := validatingWebhook("finalize", []string{"namespaces/finalize"}, admissionv1.Update)
	hook.Webhooks[0].ClientConfig.Service.Path = nil
	hook.Webhooks[0].NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace.GetName()}}
	c.Add(hook)
	defer c.Remove(hook)
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(c.SubResource("finalize").Update(t.Context(), namespace, client.DryRunAll)), "finalize.example.com")
	})
	c.Remove(namespace)
	wantStuck(t, env, namespace, "finalizing it fails:", `webhook "finalize.example.com"`)
}

// deadAPIService has no server behind it.
func deadAPIService() client.Object {
	service := &unstructured.Unstructured{}
	_ = service.UnmarshalJSON([]byte(`{"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.dead.example.com"},
		"spec": {"group": "dead.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 1,
			"insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "absent"}}}`))
	return service
}
