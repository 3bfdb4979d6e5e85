package kcmenv_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// metric adds up the API server's series of a name that have all the labels.
func metric(t *testing.T, config *rest.Config, name string, labels ...string) (sum float64) {
	t.Helper()
	text, err := kubernetes.NewForConfigOrDie(config).RESTClient().Get().AbsPath("/metrics").DoRaw(t.Context())
	kit.Must(t, err)
	for line := range strings.Lines(string(text)) {
		if series, value, _ := strings.Cut(line, "} "); strings.HasPrefix(series, name+"{") && kit.Lacks(series, labels...) == nil {
			number, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
			kit.Must(t, err)
			sum += number
		}
	}
	return sum
}

// sweepOnly has no real controller that could make up for what a sweep misses.
func sweepOnly() *kcmenv.Environment {
	return &kcmenv.Environment{CRDs: testCRDs(), FastNamespaceDeletion: true, ControllerManager: controllers("none")}
}

func removeNamespace(c kit.Client, name string) {
	c.Remove(kit.Namespace(name))
	c.AwaitGone(kit.Namespace(name))
}

func TestSweepsAndResetsReadOnlyWhatWasWritten(t *testing.T) {
	env, _ := unswept.take(t)
	widgetReads := func() float64 {
		return metric(t, env.Config, "apiserver_request_total", `verb="LIST"`, `resource="widgets"`) +
			metric(t, env.Config, "apiserver_request_total", `verb="GET"`, `resource="widgets"`)
	}

	t.Run("an untouched kind is never read", func(t *testing.T) {
		c, before := kit.NewClient(t, env.Config), widgetReads()
		c.Add(kit.Namespace("swept"))
		objects := []client.Object{c.Add(kit.ConfigMap("swept", "a")), c.Add(kit.ConfigMap("default", "b"))}
		removeNamespace(c, "swept")
		kit.Must(t, env.Reset(t.Context()))
		if c.WantGone(objects...); widgetReads() != before {
			t.Error("the widgets were read")
		}
	})

	t.Run("every way to make an object counts", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		own, err := env.AddUser(kcmenv.User{Name: kube.OwnUser, Groups: []string{kube.AdminGroup}}, nil)
		kit.Must(t, err)
		c.Add(kit.CRD("Versioned", "v1", "v2"))
		fill := func(ns string) []client.Object {
			applied, updated := kit.Custom("Widget", ns, "applied"), &coordinationv1.Lease{ObjectMeta: kit.Meta(ns, "updated")}
			kit.Must(t, c.Apply(t.Context(), client.ApplyConfigurationFromUnstructured(applied), client.FieldOwner("test")))
			kit.Must(t, c.Update(t.Context(), updated))
			objects := []client.Object{applied, updated, c.Add(kit.Custom("Versioned", ns, "not-the-preferred-version"))}
			for user, object := range map[string]client.Object{
				kube.SchedulerUser: &corev1.Secret{ObjectMeta: kit.Meta(ns, "scheduler")},
				kube.ManagerUser:   &corev1.ServiceAccount{ObjectMeta: kit.Meta(ns, "manager")},
				kube.APIServerUser: &corev1.LimitRange{ObjectMeta: kit.Meta(ns, "server")},
			} {
				added, err := env.AddUser(kcmenv.User{Name: user, Groups: []string{kube.AdminGroup}}, nil)
				kit.Must(t, err)
				objects = append(objects, kit.NewClient(t, added.Config()).Add(object))
			}
			for i := range 40 {
				objects = append(objects, c.Add(&corev1.ResourceQuota{ObjectMeta: kit.Meta(ns, fmt.Sprint("one-of-many-", i))}))
			}
			objects = append(objects, c.Add(&rbacv1.Role{ObjectMeta: metav1.ObjectMeta{Namespace: ns, GenerateName: "generated-"}}))
			return append(objects, kit.NewClient(t, own.Config()).Add(kit.ConfigMap(ns, "own")))
		}
		c.Add(kit.Namespace("varied"))
		objects := fill("varied")
		removeNamespace(c, "varied")
		c.WantGone(objects...)
		objects = fill("default")
		kit.Must(t, env.Reset(t.Context()))
		c.WantGone(objects[:2]...)
		c.WantGone(objects[3:]...)
	})

	t.Run("an object without a namespace stays, even if its request named one", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		c.Add(kit.Namespace("named"))
		global := []client.Object{c.Add(&rbacv1.ClusterRole{ObjectMeta: kit.Meta("named", "shared")}), c.Add(kit.Custom("Gadget", "named", "shared"))}
		removeNamespace(c, "named")
		c.WantPresent(global...)
		kit.Must(t, env.Reset(t.Context()))
		c.WantGone(global...)
	})

	t.Run("a CRD may have the plural of a built-in kind", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		c.Add(kit.Namespace("alike"))
		var objects []client.Object
		for _, kind := range []string{"Namespace", "Pod", "CustomResourceDefinition"} {
			c.Add(kit.CRD(kind))
			objects = append(objects, c.Add(kit.Custom(kind, "alike", "custom")))
		}
		removeNamespace(c, "alike")
		c.WantGone(objects...)
	})

	t.Run("a webhook may change an object's name", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		c.Add(kit.Namespace("mutated"))
		server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
			return admission.PatchResponseFromRaw(request.Object.Raw, bytes.ReplaceAll(request.Object.Raw, []byte("asked-for"), []byte("changed")))
		})})
		defer server.Close()
		hook := validatingWebhook("renaming", []string{"configmaps"}, admissionv1.Create).Webhooks[0]
		defer c.Remove(c.Add(&admissionv1.MutatingWebhookConfiguration{ObjectMeta: kit.Meta("", "renaming"), Webhooks: []admissionv1.MutatingWebhook{{
			Name: hook.Name, Rules: hook.Rules, SideEffects: hook.SideEffects, AdmissionReviewVersions: hook.AdmissionReviewVersions,
			ClientConfig: admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: certificateOf(server)},
		}}}))
		kit.Eventually(t, func() error {
			canary := kit.ConfigMap("default", "asked-for")
			return errors.Join(c.Create(t.Context(), canary, client.DryRunAll), kit.Lacks(canary.Name, "changed"))
		})
		renamed := c.Add(kit.ConfigMap("mutated", "asked-for"))
		removeNamespace(c, "mutated")
		c.WantGone(renamed)
	})

	t.Run("a stuck sweep watches, and reads no more", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		namespace := c.Add(kit.Namespace("stuck"))
		held := c.Add(kit.Held(kit.Custom("Widget", "stuck", "held")))
		c.Remove(namespace)
		kit.Eventually(t, func() error {
			watches := metric(t, env.Config, "apiserver_longrunning_requests", `resource="widgets"`, `scope="namespace"`)
			return kit.Unless(watches == 1, "there are %v watches of the widgets", watches)
		})
		before := widgetReads()
		// Nothing marks the absence of a request, so this allows for four polls. One read follows the watch's beginning.
		kube.Sleep(t.Context(), time.Second)
		if widgetReads() > before+1 {
			t.Error("the widgets were read again")
		}
		c.Release(held)
		c.AwaitGone(namespace)
	})

	t.Run("an aggregated API server's objects need no write", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		c.Add(kit.Namespace("extended"))
		remains := serveAggregated(t, c, "extended")
		if removeNamespace(c, "extended"); remains.Load() {
			t.Error("its object survived the namespace")
		}
	})
}

// serveAggregated serves a kind that has one object, in a namespace, until that is deleted.
func serveAggregated(t *testing.T, c kit.Client, ns string) (remains *atomic.Bool) {
	const version = "extra.example.com/v1"
	remains = &atomic.Bool{}
	remains.Store(true)
	server := httptest.NewTLSServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		switch items := ""; {
		case r.URL.Path == "/apis/"+version:
			fmt.Fprintf(w, `{"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": %q, "resources": [{"name": "things", "kind": "Thing", "namespaced": true, "verbs": ["list", "delete"]}]}`, version)
		case r.Method == http.MethodDelete:
			remains.Store(false)
			fmt.Fprint(w, `{"kind": "Status", "apiVersion": "v1", "status": "Success"}`)
		case strings.HasSuffix(r.URL.Path, "/things"):
			if remains.Load() {
				items = fmt.Sprintf(`{"metadata": {"namespace": %q, "name": "thing", "uid": "1"}}`, ns)
			}
			fmt.Fprintf(w, `{"kind": "PartialObjectMetadataList", "apiVersion": "meta.k8s.io/v1", "items": [%s]}`, items)
		default:
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	c.Add(&corev1.Service{ObjectMeta: kit.Meta("default", "extra"), Spec: corev1.ServiceSpec{Type: corev1.ServiceTypeExternalName, ExternalName: "localhost"}})
	service := &unstructured.Unstructured{}
	kit.Must(t, service.UnmarshalJSON(fmt.Appendf(nil, `{"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"namespace": "ignored", "name": "v1.extra.example.com"},
		"spec": {"group": "extra.example.com", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 1,
			"insecureSkipTLSVerify": true, "service": {"namespace": "default", "name": "extra", "port": %d}}}`, server.Listener.Addr().(*net.TCPAddr).Port)))
	c.Add(service)
	things := &metav1.PartialObjectMetadataList{TypeMeta: metav1.TypeMeta{APIVersion: version, Kind: "ThingList"}}
	kit.Eventually(t, func() error { return c.List(t.Context(), things) })
	return remains
}

func TestASweepFindsAKindThatDiscoveryDoesNotListYet(t *testing.T) {
	t.Parallel()
	env := sweepOnly()
	// The API server now takes five seconds to establish a CRD, and serves its objects meanwhile.
	env.ControlPlane.GetAPIServer().Configure().Set("apiserver-count", "2")
	c := start(t, env)
	c.Add(kit.Namespace("early"))
	c.Add(kit.CRD("Recent"))
	object := kit.Custom("Recent", "early", "first")
	apply(t, c, env.Config, object, c.Add(kit.ConfigMap("default", "owner")))
	removeNamespace(c, "early")
	kit.Eventually(t, func() error {
		err := c.Get(t.Context(), client.ObjectKeyFromObject(object), object)
		if err == nil {
			t.Fatal("the object survived its namespace")
		}
		return client.IgnoreNotFound(err)
	})
}

func TestWhatAnEarlierRunStoredIsKnown(t *testing.T) {
	t.Parallel()
	env := sweepOnly()
	env.Nodes, env.ControlPlane.Etcd = 1, &kcmenv.Etcd{DataDir: t.TempDir()}
	c := start(t, env)
	c.Add(kit.Namespace("old"))
	stored, oldPod := c.Add(kit.Custom("Widget", "old", "stored")), c.Add(kit.Pod("default", "old"))
	kit.Must(t, errors.Join(env.WaitForReady(t.Context(), oldPod), env.Stop()))

	c = start(t, env)
	removeNamespace(c, "old")
	c.WantGone(stored)
	newPod := c.Add(kit.Pod("default", "new"))
	kit.Must(t, env.WaitForReady(t.Context(), newPod, oldPod))
	if ip := current(t, c, newPod).Status.PodIP; ip == current(t, c, oldPod).Status.PodIP {
		t.Errorf("both pods have %s", ip)
	}
}
