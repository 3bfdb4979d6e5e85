package kcmenv_test

import (
	"fmt"
	"net/http/httptest"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestReset(t *testing.T) {
	env, c := resettable.take(t)
	account := &corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")}
	c.WantPresent(account)
	before := objectNames(t, env.Config)

	namespace := kit.Held(kit.Namespace("shop"))
	namespace.Spec.Finalizers = []corev1.FinalizerName{kit.Finalizer}
	c.Add(namespace)
	for _, ns := range []string{"shop", "default"} {
		c.Add(kit.Held(kit.Custom("Widget", ns, "held")))
		c.Add(kit.Claim(ns, "data"))
		c.Add(kit.BoundPod(ns, "db", "data"))
		c.Add(deployment(ns))
		c.Add(kit.ConfigMap(ns, "guarded"))
		c.Add(&corev1.Service{ObjectMeta: kit.Meta(ns, "web"), Spec: corev1.ServiceSpec{Ports: []corev1.ServicePort{{Port: 80}}}})
	}
	c.Add(kit.Held(kit.Custom("Gadget", "", "global")))
	c.Add(&rbacv1.ClusterRole{ObjectMeta: kit.Meta("", "extra")})
	c.Add(hostVolume("volume"))
	// As when the API server notes a token's last use.
	touched := c.Add(&corev1.Secret{ObjectMeta: kit.Meta("default", "touched")})
	touched.SetLabels(map[string]string{"last-used": "today"})
	kit.Must(t, c.Update(t.Context(), touched, client.FieldOwner("kube-apiserver")))
	admit(t, c, "default", func(admission.Request) admission.Response { return admission.Denied("never") }, admissionv1.Delete)
	c.Add(deadAPIService())

	dead := httptest.NewTLSServer(nil)
	dead.Close()
	late := kit.CRD("Late", "v1", "v2")
	late.Spec.Group, late.Name = "late.example.com", "lates.late.example.com"
	late.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter, Webhook: &apiextensionsv1.WebhookConversion{
		ClientConfig: &apiextensionsv1.WebhookClientConfig{URL: &dead.URL, CABundle: certificateOf(dead)}, ConversionReviewVersions: []string{"v1"},
	}}
	c.Add(late)
	instance := kit.Held(kit.Custom("Late", "default", "held"))
	instance.SetAPIVersion("late.example.com/v1")
	c.Add(instance)

	kit.Must(t, env.Reset(kit.Within(t, time.Minute)))
	after := objectNames(t, env.Config)
	// The API server drops a deleted CRD's APIService by itself.
	after.Delete("APIService v1.late.example.com", "APIService v2.late.example.com")
	if !after.Equal(before) {
		t.Errorf("Reset left %v and removed %v", sets.List(after.Difference(before)), sets.List(before.Difference(after)))
	}
	c.WantPresent(account)
	c.Cascade("default")
}

// refuseByPolicy returns the binding, which is in force within a second or so.
func refuseByPolicy(c kit.Client, resource string, operation admissionv1.OperationType) client.Object {
	policy := &admissionv1.ValidatingAdmissionPolicy{ObjectMeta: kit.Meta("", "no-"+resource), Spec: admissionv1.ValidatingAdmissionPolicySpec{
		MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{
			{RuleWithOperations: validatingWebhook("", []string{resource}, operation).Webhooks[0].Rules[0]},
		}},
		Validations: []admissionv1.Validation{{Expression: "false"}},
	}}
	c.Add(policy)
	return c.Add(&admissionv1.ValidatingAdmissionPolicyBinding{ObjectMeta: kit.Meta("", policy.Name), Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
		PolicyName: policy.Name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
	}})
}

func TestResetAfterAwkwardTests(t *testing.T) {
	env, _ := spare.take(t)

	t.Run("an admission policy is no longer enforced", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		refuseByPolicy(c, "secrets", admissionv1.Create)
		create := func() error {
			return c.Create(t.Context(), &corev1.Secret{ObjectMeta: kit.Meta("default", "s")}, client.DryRunAll)
		}
		kit.Eventually(t, func() error { return kit.Unless(create() != nil, "the policy is not in force") })
		if err := create(); !kube.RefusedByAdmission(err) {
			t.Errorf("%v is not recognized as a refusal by admission", err)
		}
		kit.Must(t, env.Reset(t.Context()))
		kit.Must(t, create())
	})

	t.Run("a policy that has just gone is not taken for an immutable field", func(t *testing.T) {
		c, kept := kit.NewClient(t, env.Config), clusterRole("system:heapster")
		c.Merge(kept, `{"metadata": {"labels": {"a": "b"}}}`)
		binding := refuseByPolicy(c, "clusterroles", admissionv1.Update)
		kit.Eventually(t, func() error {
			return kit.Lacks(fmt.Sprint(c.Update(t.Context(), kept.DeepCopy(), client.DryRunAll)), "no-clusterroles")
		})
		c.Remove(binding)
		c.Remove(&admissionv1.ValidatingAdmissionPolicy{ObjectMeta: kit.Meta("", binding.GetName())})
		kit.Must(t, env.Reset(t.Context()))
		c.WantPresent(kept)
	})

	t.Run("a namespace that was finalized by hand", func(t *testing.T) {
		c, namespace := kit.NewClient(t, env.Config), kit.Namespace("forced")
		c.Add(namespace)
		held := c.Add(kit.Held(kit.ConfigMap("forced", "held")))
		c.Remove(namespace)
		c.WantPresent(namespace)
		namespace.Spec.Finalizers = nil
		kit.Must(t, c.SubResource("finalize").Update(t.Context(), namespace))
		c.AwaitGone(namespace)
		kit.Must(t, env.Reset(t.Context()))
		c.WantGone(held, kit.Namespace("forced"))
	})

	t.Run("what Start installed does not go with an owner", func(t *testing.T) {
		c, installed := kit.NewClient(t, env.Config), kit.CRD("Widget")
		c.WantPresent(installed)
		installed.OwnerReferences = []metav1.OwnerReference{c.Reference(c.Add(kit.Custom("Gadget", "", "owner")))}
		kit.Must(t, c.Update(t.Context(), installed))
		// The test's webhook has stopped, and keeps the reference from being taken off at first.
		hook := validatingWebhook("stopped", []string{"customresourcedefinitions"}, admissionv1.Update)
		hook.Webhooks[0].ClientConfig.Service.Path = nil
		c.Add(hook)
		kit.Eventually(t, func() error {
			return kit.Lacks(fmt.Sprint(c.Update(t.Context(), installed.DeepCopy(), client.DryRunAll)), "stopped.example.com")
		})
		kit.Must(t, env.Reset(t.Context()))
		if !c.Exists(installed) || len(installed.OwnerReferences) > 0 {
			t.Errorf("the CRD is gone, or still has the owners %v", installed.OwnerReferences)
		}
	})
}
