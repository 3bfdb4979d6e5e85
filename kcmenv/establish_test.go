package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// awaitVerdict creates a CRD, and returns the first state of it that a watcher sees established, or refused that.
func awaitVerdict(t *testing.T, config *rest.Config, crd *apiextensionsv1.CustomResourceDefinition) (*apiextensionsv1.CustomResourceDefinition, apiextensionsv1.CustomResourceDefinitionCondition) {
	t.Helper()
	crds := clientset.NewForConfigOrDie(config).ApiextensionsV1().CustomResourceDefinitions()
	created, err := crds.Create(t.Context(), crd, metav1.CreateOptions{})
	kit.Must(t, err)
	events, err := crds.Watch(kit.Within(t, time.Minute), metav1.SingleObject(created.ObjectMeta))
	kit.Must(t, err)
	defer events.Stop()
	for event := range events.ResultChan() {
		if now, isCRD := event.Object.(*apiextensionsv1.CustomResourceDefinition); isCRD {
			if verdict := apihelpers.FindCRDCondition(now, apiextensionsv1.Established); verdict != nil && verdict.Reason != "Installing" {
				return now, *verdict
			}
		}
	}
	t.Fatalf("%s got no verdict", crd.Name)
	return nil, apiextensionsv1.CustomResourceDefinitionCondition{}
}

func TestNewCRDsAreEstablishedAsUnderEnvtestButWithNoDelay(t *testing.T) {
	env, c := unswept.take(t)

	t.Run("no create is delayed", func(t *testing.T) {
		if crd, _ := awaitVerdict(t, env.Config, kit.CRD("Prompt")); kit.DelaysCreates(crd) {
			t.Error("the CRD counts as just established")
		}
	})

	t.Run("a client's update straight afterwards meets no conflict, and a webhook sees nothing new", func(t *testing.T) {
		var seen kit.Buffer
		server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
			fmt.Fprintln(&seen, request.Name, request.Operation, request.SubResource, request.UserInfo.Username)
			return admission.Allowed("")
		})})
		defer server.Close()
		hook := validatingWebhook("crds", []string{"customresourcedefinitions", "customresourcedefinitions/status"}, admissionv1.OperationAll)
		hook.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: certificateOf(server)}
		defer c.Remove(c.Add(hook))
		kit.Eventually(t, func() error {
			return errors.Join(c.Create(t.Context(), kit.CRD("Canary"), client.DryRunAll), kit.Lacks(seen.String(), "canarys"))
		})

		crd, _ := awaitVerdict(t, env.Config, kit.CRD("Watched"))
		kit.NewClient(t, env.Config).Add(kit.Custom("Watched", "default", "first"))
		crd.Labels = map[string]string{"updated": "yes"}
		kit.Must(t, c.Update(t.Context(), crd))
		// The API server may repeat a write of its own after a conflict.
		got := slices.Compact(seen.Lines("watcheds"))
		want := []string{crd.Name + " CREATE  admin", crd.Name + " UPDATE status system:apiserver", crd.Name + " UPDATE  admin"}
		if !slices.Equal(got, want) {
			t.Errorf("the webhook saw %q, want %q", got, want)
		}
	})

	t.Run("a CRD whose names are taken is not established", func(t *testing.T) {
		first, _ := awaitVerdict(t, env.Config, kit.CRD("Original"))
		copied := kit.CRD("Copy")
		copied.Spec.Names.Kind = "Original"
		awaitVerdict(t, env.Config, copied)
		awaitVerdict(t, env.Config, kit.CRD("Afterwards"))
		if c.Exists(copied); apihelpers.IsCRDConditionTrue(copied, apiextensionsv1.Established) {
			t.Fatalf("got %v", copied.Status)
		}
		c.Remove(first)
		kit.Eventually(t, func() error {
			return kit.Unless(c.Exists(copied) && apihelpers.IsCRDConditionTrue(copied, apiextensionsv1.Established), "got %v", copied.Status)
		})
	})

	t.Run("an invalid CA bundle gets the API server's verdict", func(t *testing.T) {
		crd := kit.CRD("Placeholder")
		crd.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.WebhookConverter, Webhook: &apiextensionsv1.WebhookConversion{
			ClientConfig: &apiextensionsv1.WebhookClientConfig{URL: ptr.To("https://127.0.0.1:1"), CABundle: []byte("\n")}, ConversionReviewVersions: []string{"v1"},
		}}
		want := "InvalidCABundle"
		if realMinor(t) < 31 {
			want = "InitialNamesAccepted"
		}
		if _, verdict := awaitVerdict(t, env.Config, crd); verdict.Reason != want {
			t.Errorf("got %v, want %s", verdict, want)
		}
	})
}
