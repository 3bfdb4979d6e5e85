package kcmenv_test

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func clusterRole(name string) *rbacv1.ClusterRole {
	return &rbacv1.ClusterRole{ObjectMeta: kit.Meta("", name)}
}

// contentOf returns an object as JSON, without what an object that has come back cannot have.
func contentOf(t *testing.T, c kit.Client, object client.Object) string {
	t.Helper()
	kind, err := c.GroupVersionKindFor(object)
	kit.Must(t, err)
	stored := &unstructured.Unstructured{}
	stored.SetGroupVersionKind(kind)
	kit.Must(t, c.Get(t.Context(), client.ObjectKeyFromObject(object), stored))
	for _, field := range []string{"uid", "resourceVersion", "generation", "creationTimestamp", "managedFields"} {
		unstructured.RemoveNestedField(stored.Object, "metadata", field)
	}
	if kind.Kind == "CustomResourceDefinition" {
		unstructured.RemoveNestedField(stored.Object, "status", "conditions")
	}
	encoded, err := json.Marshal(stored)
	kit.Must(t, err)
	return string(encoded)
}

func TestResetUndoesChangesToWhatItKeeps(t *testing.T) {
	env, _ := resettable.take(t)
	merge := func(patch string) func(kit.Client, client.Object) {
		return func(c kit.Client, object client.Object) { c.Merge(object, patch) }
	}
	remove := func(c kit.Client, object client.Object) { c.Remove(object) }
	hold := merge(`{"metadata": {"finalizers": ["example.com/cleanup"]}}`)
	binding := &rbacv1.ClusterRoleBinding{ObjectMeta: kit.Meta("", "system:basic-user")}
	for name, test := range map[string]struct {
		object client.Object
		change func(kit.Client, client.Object)
	}{
		"a label is added":   {kit.Namespace("kube-public"), merge(`{"metadata": {"labels": {"a": "b"}, "annotations": {"c": "d"}}}`)},
		"a label is removed": {clusterRole("system:discovery"), merge(`{"metadata": {"labels": null}}`)},
		"a map's only key":   {clusterRole("system:kube-dns"), merge(`{"metadata": {"annotations": {"rbac.authorization.kubernetes.io/autoupdate": "false"}}}`)},
		"a status is changed": {kit.Namespace("kube-system"), func(c kit.Client, object client.Object) {
			kit.Must(t, c.Status().Patch(t.Context(), object, client.RawPatch(types.MergePatchType, []byte(`{"status": {"conditions": [{"type": "Odd", "status": "True"}]}}`))))
		}},
		"a list is changed":   {clusterRole("system:heapster"), merge(`{"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]}`)},
		"a field is added":    {&corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")}, merge(`{"automountServiceAccountToken": false}`)},
		"a CRD is changed":    {kit.CRD("Widget"), merge(`{"spec": {"names": {"shortNames": ["wi"]}}}`)},
		"a finalizer is set":  {&schedulingv1.PriorityClass{ObjectMeta: kit.Meta("", "system-node-critical")}, hold},
		"a webhook is eased":  {&admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", "installed")}, merge(`{"webhooks": null}`)},
		"a role is deleted":   {clusterRole("system:node-bootstrapper"), remove},
		"an aggregate's part": {clusterRole("system:aggregate-to-view"), remove},
		"a role is left terminating": {clusterRole("system:monitoring"), func(c kit.Client, object client.Object) {
			hold(c, object)
			c.Remove(object)
		}},
		"a binding is replaced by one that cannot be changed back": {binding, func(c kit.Client, object client.Object) {
			c.Remove(object)
			c.Add(&rbacv1.ClusterRoleBinding{ObjectMeta: kit.Meta("", binding.Name), RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "view"}})
		}},
		"a collection is deleted": {&rbacv1.Role{ObjectMeta: kit.Meta("kube-public", "system:controller:bootstrap-signer")}, func(c kit.Client, object client.Object) {
			kit.Must(t, c.DeleteAllOf(t.Context(), object, client.InNamespace("kube-public")))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			c := kit.NewClient(t, env.Config)
			before := contentOf(t, c, test.object)
			// The second time, the fields are those that Reset has written.
			for round := range 2 {
				test.change(c, test.object)
				kit.Must(t, env.Reset(t.Context()))
				if after := contentOf(t, c, test.object); after != before {
					t.Errorf("in round %d it was\n%s\nand is\n%s", round, before, after)
				}
			}
		})
	}
}

func TestResetReturnsOnceWhatItRestoredIsInForce(t *testing.T) {
	env, c := spare.take(t)
	createPod := func() error { return c.Create(t.Context(), kit.BoundPod("default", "lax"), client.DryRunAll) }
	c.Merge(kit.Namespace("default"), `{"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}`)
	kit.Eventually(t, func() error { return kit.Lacks(fmt.Sprint(createPod()), "violates PodSecurity") })
	kit.Must(t, env.Reset(t.Context()))
	kit.Must(t, createPod())

	c.Remove(kit.CRD("Widget"))
	kit.Must(t, env.Reset(t.Context()))
	kit.Must(t, kit.NewClient(t, env.Config).Create(t.Context(), kit.Custom("Widget", "default", "served")))
}

func TestResetLeavesToTheControlPlaneWhatThatMaintains(t *testing.T) {
	env, c := resettable.take(t)
	view, rootCA := clusterRole("view"), kit.ConfigMap("default", "kube-root-ca.crt")
	before := contentOf(t, c, view)
	extra := clusterRole("extra")
	extra.Labels = map[string]string{"rbac.authorization.k8s.io/aggregate-to-view": "true"}
	extra.Rules = []rbacv1.PolicyRule{{APIGroups: []string{"example.com"}, Resources: []string{"things"}, Verbs: []string{"get"}}}
	c.Add(extra)
	kit.Eventually(t, func() error { return kit.Lacks(contentOf(t, c, view), "things") })
	c.Remove(rootCA)
	kit.Must(t, env.Reset(t.Context()))
	c.WantPresent(kit.ConfigMap("default", rootCA.Name))
	kit.Eventually(t, func() error {
		return kit.Unless(contentOf(t, c, view) == before, "view is still %s", contentOf(t, c, view))
	})
}

// keepPatching acts as an operator that has its way with an object, for as long as another exists.
func keepPatching(t *testing.T, c kit.Client, object client.Object, change metav1.ObjectMeta, while client.Object) (stop func()) {
	patch, err := json.Marshal(metav1.PartialObjectMetadata{ObjectMeta: change})
	kit.Must(t, err)
	reconcile := func(ctx context.Context) error {
		return c.Patch(ctx, object.DeepCopyObject().(client.Object), client.RawPatch(types.MergePatchType, patch))
	}
	kit.Must(t, reconcile(t.Context()))
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Add(1)
	go func() {
		defer running.Done()
		for c.Get(ctx, client.ObjectKeyFromObject(while), while.DeepCopyObject().(client.Object)) == nil {
			_ = reconcile(ctx) // The object may be gone, which the test then finds.
		}
	}()
	return func() {
		cancel()
		running.Wait()
	}
}

func TestAChangeThatAnOperatorKeepsMakingIsUndoneOnceItStops(t *testing.T) {
	env, c := spare.take(t)
	role := clusterRole("system:kube-dns")
	before := contentOf(t, c, role)
	stop := keepPatching(t, c, role, metav1.ObjectMeta{Labels: map[string]string{"set-by": "an-operator"}}, role)
	defer stop()
	kit.Eventually(t, func() error {
		kit.Must(t, env.Reset(t.Context()))
		return kit.Lacks(logged.String(), "Reset leaves a change to ClusterRole system:kube-dns")
	})
	stop()
	kit.Eventually(t, func() error {
		kit.Must(t, env.Reset(t.Context()))
		return kit.Unless(contentOf(t, c, role) == before, "the label is still there")
	})
}

func TestResetKeepsWhatAnOperatorKeepsAdopting(t *testing.T) {
	env, c := spare.take(t)
	role := clusterRole("system:heapster")
	c.WantPresent(role)
	owner := c.Add(kit.Custom("Gadget", "", "adopter"))
	defer keepPatching(t, c, clusterRole(role.Name), metav1.ObjectMeta{OwnerReferences: []metav1.OwnerReference{c.Reference(owner)}}, owner)()
	kit.Must(t, env.Reset(t.Context()))
	c.Cascade("default")
	if !c.Exists(role) || len(role.OwnerReferences) > 0 {
		t.Errorf("the role is gone, is another, or has the owners %v", role.OwnerReferences)
	}
}

func TestAnAccountsConfigOutlastsReset(t *testing.T) {
	env, c := spare.take(t)
	const ns = "outlasting"
	namespace := c.Add(kit.Namespace(ns))
	c.Merge(namespace, `{"metadata": {"labels": {"set-by": "a-test"}}}`)
	as := kit.NewClient(t, operator(t, env, ns, grant(t, "first", `{apiGroups: [""], resources: [secrets], verbs: [list]}`)))
	list := func(into client.ObjectList) error { return as.List(t.Context(), into, client.InNamespace(ns)) }
	made := c.Add(kit.ConfigMap(ns, "made"))
	c.Remove(&rbacv1.RoleBinding{ObjectMeta: kit.Meta(ns, "operator")})
	for range 2 {
		kit.Must(t, env.Reset(t.Context()))
		kit.Must(t, list(&corev1.SecretList{}))
	}
	c.WantGone(made)
	if now := contentOf(t, c, namespace); strings.Contains(now, "a-test") {
		t.Errorf("the namespace is still %s", now)
	}

	// An account that has an owner is a test's own.
	owned := c.Add(&corev1.ServiceAccount{ObjectMeta: kit.Meta("operand", "operator")}, c.Add(kit.ConfigMap(c.Add(kit.Namespace("operand")).GetName(), "owner")))
	operator(t, env, "operand")
	kit.Must(t, env.Reset(t.Context()))
	c.WantGone(owned, kit.Namespace("operand"))

	// The binding has another name this time, so nothing overwrites the first.
	operator(t, env, ns, kit.WriteFile(t, t.TempDir()+"/rbac.yaml", `
{apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: second}, rules: [{apiGroups: [""], resources: [pods], verbs: [list]}]}
---
{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: second}, roleRef: {kind: Role, name: second}, subjects: [{kind: ServiceAccount, name: operator}]}`))
	for range 2 {
		kit.Must(t, list(&corev1.PodList{}))
		kit.WantError(t, list(&corev1.SecretList{}), "forbidden")
		kit.Must(t, env.Reset(t.Context()))
	}

	// Its token is void now, so nothing is kept for it.
	c.Remove(&corev1.ServiceAccount{ObjectMeta: kit.Meta(ns, "operator")})
	kit.Must(t, env.Reset(t.Context()))
	c.WantGone(kit.Namespace(ns))
}
