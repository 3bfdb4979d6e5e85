package kcmtest_test

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func checkingWebhook() *admissionv1.ValidatingWebhookConfiguration {
	return &admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", "checking"), Webhooks: []admissionv1.ValidatingWebhook{{
		Name:         "checking.example.com",
		ClientConfig: admissionv1.WebhookClientConfig{Service: &admissionv1.ServiceReference{Namespace: "system", Name: "webhook", Path: ptr.To("check")}},
		Rules: []admissionv1.RuleWithOperations{{
			Operations: []admissionv1.OperationType{admissionv1.Create},
			Rule:       admissionv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"configmaps"}},
		}},
		ObjectSelector: &metav1.LabelSelector{MatchLabels: map[string]string{"checked": "true"}},
		SideEffects:    ptr.To(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
	}}}
}

// setUpOperator adds a webhook that refuses everything, and a controller that removes its finalizer from Secrets.
func setUpOperator(mgr manager.Manager) error {
	mgr.GetWebhookServer().Register("/check", &admission.Webhook{Handler: admission.HandlerFunc(func(context.Context, admission.Request) admission.Response {
		return admission.Denied("the operator says no")
	})})
	return ctrl.NewControllerManagedBy(mgr).For(&corev1.Secret{}).Complete(reconcile.AsReconciler(mgr.GetClient(), releaser{mgr.GetClient()}))
}

type releaser struct{ client.Client }

func (r releaser) Reconcile(ctx context.Context, secret *corev1.Secret) (ctrl.Result, error) {
	if secret.DeletionTimestamp != nil && controllerutil.RemoveFinalizer(secret, kit.Finalizer) {
		return ctrl.Result{}, r.Update(ctx, secret)
	}
	return ctrl.Result{}, nil
}

func TestManagerIsReadyAtOnceAndOutlivesTheNamespaces(t *testing.T) {
	c := useShared(t)
	// Holding the default metrics port shows that no manager wants it. It may be somebody else's already.
	if metrics, err := net.Listen("tcp", "127.0.0.1:8080"); err == nil {
		defer metrics.Close()
	}
	for range 3 {
		u := &usersTest{name: "operated"}
		before := kcmtest.Namespace(u, shared)
		mgr := kcmtest.Manager(u, shared, nil, manager.Options{}, setUpOperator)
		if u.failed {
			t.Fatal(u.output.String())
		}
		checked := kit.ConfigMap("default", "checked")
		checked.Labels = map[string]string{"checked": "true"}
		kit.WantError(t, kcmtest.Client(u, shared).Create(t.Context(), checked), "the operator says no")
		kit.Must(t, mgr.GetClient().List(t.Context(), &corev1.SecretList{}))
		for _, ns := range []string{before, kcmtest.Namespace(u, shared)} {
			c.Add(kit.Held(&corev1.Secret{ObjectMeta: kit.Meta(ns, "finalized")}))
		}
		if u.end(); u.failed || mgr.GetScheme() != shared.Scheme {
			t.Fatalf("the test failed, or the scheme is another: %s", &u.output)
		}
		kit.WantError(t, c.Create(t.Context(), checked), "checking.example.com", "connection refused")
	}
}

func TestManagerKeepsTheCallersOptions(t *testing.T) {
	useShared(t)
	free, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Must(t, errors.Join(err, free.Close()))
	options := manager.Options{
		Scheme: runtime.NewScheme(), Metrics: server.Options{BindAddress: free.Addr().String()}, Controller: config.Controller{SkipNameValidation: ptr.To(false)},
	}
	mgr := kcmtest.Manager(t, shared, nil, options, nil)
	if mgr.GetScheme() != options.Scheme || *mgr.GetControllerOptions().SkipNameValidation {
		t.Error("the caller's scheme or name validation was replaced")
	}
	kit.Eventually(t, func() error {
		conn, err := net.Dial("tcp", free.Addr().String())
		if err == nil {
			err = conn.Close()
		}
		return err
	})
}

func TestAManagersErrorFailsItsTest(t *testing.T) {
	useShared(t)
	blind, err := shared.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "default", Name: "cacheless"})
	kit.Must(t, err)
	failLater := make(chan struct{})
	for name, test := range map[string]struct {
		setup func(manager.Manager) error
		want  []string
	}{
		"in setup": {func(manager.Manager) error { return errors.New("out of order") }, []string{"set up the manager: out of order"}},
		"later": {func(mgr manager.Manager) error {
			return mgr.Add(manager.RunnableFunc(func(context.Context) error {
				<-failLater
				return errors.New("out of order")
			}))
		}, []string{"the manager stopped with an error: out of order"}},
		"a cache that cannot fill": {func(mgr manager.Manager) error {
			_, err := mgr.GetCache().GetInformer(t.Context(), &corev1.Secret{})
			return err
		}, []string{"its cache has not filled", "cacheless may not list secrets"}},
	} {
		u := &usersTest{name: name}
		kcmtest.ReportOnFailure(u, shared)
		if mgr := kcmtest.Manager(u, shared, blind, manager.Options{Controller: config.Controller{CacheSyncTimeout: 3 * time.Second}}, test.setup); mgr != nil {
			close(failLater)
			// A manager that is stopping takes no more runnables.
			kit.Eventually(t, func() error {
				return kit.Unless(mgr.Add(manager.RunnableFunc(func(context.Context) error { return nil })) != nil, "it still runs")
			})
		}
		if u.end(); !u.failed {
			t.Errorf("%s: the test passed", name)
		}
		kit.WantText(t, u.output.String(), test.want...)
	}
}
