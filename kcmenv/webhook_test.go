package kcmenv_test

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/internal/cachebug"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// validatingWebhook is as controller-gen writes one, with a Service for envtest to replace.
func validatingWebhook(name string, resources []string, operations ...admissionv1.OperationType) *admissionv1.ValidatingWebhookConfiguration {
	return &admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", name), Webhooks: []admissionv1.ValidatingWebhook{{
		Name:         name + ".example.com",
		ClientConfig: admissionv1.WebhookClientConfig{Service: &admissionv1.ServiceReference{Namespace: "system", Name: "webhook", Path: ptr.To("validate")}},
		Rules: []admissionv1.RuleWithOperations{{
			Operations: operations,
			Rule:       admissionv1.Rule{APIGroups: []string{"*"}, APIVersions: []string{"*"}, Resources: resources},
		}},
		SideEffects: ptr.To(admissionv1.SideEffectClassNone), AdmissionReviewVersions: []string{"v1"},
	}}}
}

// admit has decide judge operations on the ConfigMaps of one namespace, and
// returns once it is in force. The function that it returns removes it.
func admit(t *testing.T, c kit.Client, ns string, decide func(admission.Request) admission.Response, operations ...admissionv1.OperationType) func() {
	const canary = "canary"
	server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		if request.Name == canary {
			return admission.Denied(canary)
		}
		return decide(request)
	})})
	hook := validatingWebhook(strings.Trim(ns[max(0, len(ns)-20):], "-"), []string{"configmaps"}, append(operations, admissionv1.Create)...)
	hook.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: certificateOf(server)}
	hook.Webhooks[0].NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: ns}}
	c.Add(hook)
	remove := func() { kit.Must(t, client.IgnoreNotFound(c.Delete(context.Background(), hook))) }
	t.Cleanup(func() {
		remove()
		server.Close()
	})
	kit.Eventually(t, func() error {
		return kit.Unless(c.Create(t.Context(), kit.ConfigMap(ns, canary), client.DryRunAll) != nil, "the webhook is not in force")
	})
	return remove
}

func certificateOf(server *httptest.Server) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
}

// convert is a conversion webhook for versions that differ only in name.
func convert(w http.ResponseWriter, r *http.Request) {
	var review apiextensionsv1.ConversionReview
	if err := json.NewDecoder(r.Body).Decode(&review); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	review.Response = &apiextensionsv1.ConversionResponse{UID: review.Request.UID, Result: metav1.Status{Status: metav1.StatusSuccess}}
	for _, raw := range review.Request.Objects {
		object := &unstructured.Unstructured{}
		_ = object.UnmarshalJSON(raw.Raw)
		object.SetAPIVersion(review.Request.DesiredAPIVersion)
		review.Response.ConvertedObjects = append(review.Response.ConvertedObjects, runtime.RawExtension{Object: object})
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(review)
}

// serveWebhooks listens where envtest pointed the webhooks, as a suite's manager does.
func serveWebhooks(t *testing.T, options kcmenv.WebhookInstallOptions, handler http.Handler) *httptest.Server {
	pair, err := tls.LoadX509KeyPair(filepath.Join(options.LocalServingCertDir, "tls.crt"), filepath.Join(options.LocalServingCertDir, "tls.key"))
	kit.Must(t, err)
	listener, err := net.Listen("tcp", net.JoinHostPort(options.LocalServingHost, strconv.Itoa(options.LocalServingPort)))
	kit.Must(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler}, TLS: &tls.Config{Certificates: []tls.Certificate{pair}}}
	server.StartTLS()
	t.Cleanup(server.Close)
	return server
}

// posingAs returns an environment on env's cluster, whose API server seems to be of another version.
func posingAs(t *testing.T, env *kcmenv.Environment, version string) *kcmenv.Environment {
	config := rest.CopyConfig(env.Config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return kube.RoundTripperFunc(func(request *http.Request) (*http.Response, error) {
			if request.URL.Path != "/version" {
				return next.RoundTrip(request)
			}
			answer := httptest.NewRecorder()
			fmt.Fprintf(answer, `{"gitVersion": %q}`, version)
			return answer.Result(), nil
		})
	})
	posing := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: config}
	kcmtest.Start(t, posing)
	return posing
}

func TestTheCacheBugIsNotBlamedWithoutAConversionWebhook(t *testing.T) {
	env, c, namespace := stock.use(t)
	wantExplanation(t, posingAs(t, env, "v1.31.0"), c.Add(kit.ConfigMap(namespace, "kept")), func(explanation string) error {
		return kit.Unless(!strings.Contains(explanation, "cache bug"), "got %s", explanation)
	})
}

func TestWebhooksServedAndThenDead(t *testing.T) {
	t.Parallel()
	// Objects are stored as v1, and the collector asks for v2.
	env := &kcmenv.Environment{
		CRDs: []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Converted", "v1", "v2")},
		WebhookInstallOptions: kcmenv.WebhookInstallOptions{
			IgnoreSchemeConvertible: true,
			ValidatingWebhooks:      []*admissionv1.ValidatingWebhookConfiguration{validatingWebhook("deletes", []string{"secrets"}, admissionv1.Delete)},
		},
		FastNamespaceDeletion: true,
	}
	c := start(t, env)
	var deleters kit.Buffer
	mux := http.NewServeMux()
	mux.HandleFunc("/convert", convert)
	mux.Handle("/validate", &admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		_, _ = deleters.Write([]byte(request.UserInfo.Username + " " + strings.Join(request.UserInfo.Groups, ",") + "\n"))
		return admission.Allowed("")
	})})
	server := serveWebhooks(t, env.WebhookInstallOptions, mux)

	owner := c.Add(kit.Custom("Converted", "default", "owner"))
	child := c.Add(&corev1.Secret{ObjectMeta: kit.Meta("default", "child")}, owner)
	c.Remove(owner)
	c.AwaitGone(child)
	deleters.AwaitLine(t, kube.CollectorUser+" ", "system:serviceaccounts:kube-system")

	server.Close()
	namespace := c.Add(kit.Namespace("converted"))
	c.Add(kit.Custom("Converted", "converted", "unreadable"))
	crd, address := "converteds."+kit.Group, server.Listener.Addr().String()
	logged.AwaitLine(t, "held up by a conversion webhook", crd, address)
	kit.Must(t, env.ControllerManager.PauseGC())
	stalled := env.ControllerManager.ResumeGC(t.Context())
	kit.WantError(t, stalled, crd, "conversion webhook", address)
	if strings.Contains(stalled.Error(), "cache bug") != (cachebug.Warning(kit.RealVersion(t)) != "") {
		t.Errorf("on Kubernetes %s, got: %v", kit.RealVersion(t), stalled)
	}
	// The caches of early 1.31 and 1.32 can drop an object that they fail to convert,
	// and then list none. Any change to the CRD has them filled afresh.
	kit.Must(t, c.Patch(t.Context(), kit.CRD("Converted"), client.RawPatch("application/merge-patch+json", []byte(`{"spec":{"names":{"shortNames":["cv"]}}}`))))
	kit.Eventually(t, func() error {
		list := &unstructured.UnstructuredList{}
		list.SetGroupVersionKind(schema.GroupVersionKind{Group: kit.Group, Version: "v2", Kind: "ConvertedList"})
		return kit.Lacks(fmt.Sprint(c.List(kit.Within(t, time.Second), list, client.Limit(100))), "conversion webhook")
	})
	kit.Must(t, env.DeleteAndWait(t.Context(), c.Add(kit.ConfigMap("converted", "unrelated"))))
	logged.AwaitLine(t, "DeleteAndWait cannot see", crd)
	c.Remove(namespace)
	wantStuck(t, env, namespace, "CustomResourceDefinition "+crd+": its conversion webhook at https://"+address)
	wantStuck(t, posingAs(t, env, "v1.32.3"), namespace, "Kubernetes 1.32.3 has a cache bug", "use 1.32.4 or later")

	serveWebhooks(t, env.WebhookInstallOptions, mux)
	c.Cascade("default")
	c.AwaitGone(namespace)
}

func TestStartWithAWebhookThatHangs(t *testing.T) {
	t.Parallel()
	// A suite may hold its port before it serves it.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	kit.Must(t, err)
	defer listener.Close()
	hook := validatingWebhook("hangs", []string{"configmaps"}, admissionv1.Create)
	hook.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{URL: ptr.To("https://" + listener.Addr().String())}
	env := &kcmenv.Environment{ControllerManager: controllers("+accounts")}
	env.WebhookInstallOptions.ValidatingWebhooks = append(env.WebhookInstallOptions.ValidatingWebhooks, hook)
	start(t, env).WantPresent(&corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")})
	logged.AwaitLine(t, "not waiting for ConfigMap default/kube-root-ca.crt", "is an admission webhook hanging?")
}

func TestNamespaceWaitsForASlowWebhook(t *testing.T) {
	env, c := resettable.take(t)
	server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		if request.Name == "canary" {
			return admission.Denied("canary")
		}
		time.Sleep(3 * time.Second) // Longer than Start would wait for an answer.
		return admission.Allowed("")
	})})
	defer server.Close()
	hook := validatingWebhook("slow", []string{"serviceaccounts"}, admissionv1.Create)
	hook.Webhooks[0].ClientConfig = admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: certificateOf(server)}
	c.Add(hook)
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(c.Create(t.Context(), &corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "canary")}, client.DryRunAll)), "denied")
	})
	c.WantPresent(&corev1.ServiceAccount{ObjectMeta: kit.Meta(kcmtest.Namespace(t, env), "default")})
}
