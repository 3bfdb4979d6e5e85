package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestResetRemovesAnObjectThatItsCRDNoLongerAccepts(t *testing.T) {
	env, c := spare.take(t)
	kept := contentOf(t, c, kit.CRD("Widget"))
	c.Add(kit.CRD("Strict"))
	var older []client.Object
	for _, kind := range []string{"Strict", "Widget"} {
		object := c.Add(kit.Held(kit.Custom(kind, "default", "older")))
		older = append(older, object)
		kit.Must(t, c.Patch(t.Context(), kit.CRD(kind), client.RawPatch(types.JSONPatchType,
			[]byte(`[{"op": "add", "path": "/spec/versions/0/schema/openAPIV3Schema/required", "value": ["spec"]}]`))))
		kit.Eventually(t, func() error {
			err := c.Patch(t.Context(), object.DeepCopyObject().(client.Object), client.RawPatch(types.MergePatchType, []byte(`{"metadata": {"finalizers": null}}`)), client.DryRunAll)
			return kit.Lacks(fmt.Sprint(err), "spec: Required")
		})
	}
	kit.Must(t, env.Reset(t.Context()))
	c.WantGone(kit.CRD("Strict"), older[1])
	if now := contentOf(t, c, kit.CRD("Widget")); now != kept {
		t.Errorf("the kept CRD was\n%s\nand is\n%s", kept, now)
	}
}

func TestResetRemovesATestsWebhookFirst(t *testing.T) {
	env, c := spare.take(t)
	var objects []client.Object
	for i := range 70 {
		objects = append(objects, c.Add(kit.ConfigMap("default", fmt.Sprint("guarded-", i))))
	}
	admit(t, c, "default", func(admission.Request) admission.Response {
		<-t.Context().Done()
		return admission.Allowed("")
	}, admissionv1.Delete)
	kit.Must(t, env.Reset(t.Context()))
	c.WantGone(objects...)
}

func TestAResetThatTimesOutNamesWhatIsLeft(t *testing.T) {
	env, c := resettable.take(t)
	c.Add(&corev1.LimitRange{ObjectMeta: kit.Meta("default", "guarded")})
	wantTimeout := func(parts ...string) {
		t.Helper()
		err := env.Reset(kit.Within(t, 3*time.Second))
		if kit.WantError(t, err, append(parts, "reset did not finish", "LimitRange default/guarded")...); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%v does not wrap the deadline", err)
		}
	}
	// The webhook that Start installed refuses, since nobody serves it.
	wantTimeout("installed.example.com")

	hang := make(chan struct{})
	defer close(hang)
	serveWebhooks(t, env.WebhookInstallOptions, &admission.Webhook{Handler: admission.HandlerFunc(func(context.Context, admission.Request) admission.Response {
		<-hang
		return admission.Allowed("")
	})})
	wantTimeout()
	c.Remove(&admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", "installed")})
	kit.Eventually(t, func() error {
		return client.IgnoreNotFound(c.Delete(kit.Within(t, time.Second), &corev1.LimitRange{ObjectMeta: kit.Meta("default", "guarded")}))
	})
}
