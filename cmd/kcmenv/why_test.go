//go:build unix

package main

import (
	"context"
	"encoding/pem"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/process"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func shell(t *testing.T, kubeconfig, args string) *call {
	return kcmenvCall(t, []string{"KUBECONFIG=" + kubeconfig}, strings.Fields(args)...)
}

// admit installs a webhook that has decide judge an operation on ConfigMaps.
func admit(t *testing.T, c kit.Client, operation admissionv1.OperationType, decide func(admission.Request) admission.Response) client.Object {
	server := httptest.NewTLSServer(&admission.Webhook{Handler: admission.HandlerFunc(func(_ context.Context, request admission.Request) admission.Response {
		return decide(request)
	})})
	t.Cleanup(server.Close)
	hooks, _ := refusingWebhook("deciding")
	hook := &hooks[0].Webhooks[0]
	hook.ClientConfig = admissionv1.WebhookClientConfig{URL: &server.URL, CABundle: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})}
	hook.Rules[0].Operations, hook.Rules[0].Resources = []admissionv1.OperationType{operation}, []string{"configmaps"}
	return c.Add(hooks[0])
}

// refuseUpdates refuses every update of a ConfigMap, and notes the names of those that it has seen.
func refuseUpdates(t *testing.T, c kit.Client) (seen *kit.Buffer) {
	seen = &kit.Buffer{}
	admit(t, c, admissionv1.Update, func(request admission.Request) admission.Response {
		_, _ = seen.Write([]byte(request.Name + "\n"))
		return admission.Denied("no updates")
	})
	canary := c.Add(kit.ConfigMap("default", "canary"))
	kit.Eventually(t, func() error {
		return kit.Unless(c.Update(t.Context(), canary, client.DryRunAll) != nil, "the webhook is not in force")
	})
	return seen
}

func TestWhy(t *testing.T) {
	t.Parallel()
	host := up(t)
	c := kit.NewClient(t, host.config)
	why := func(args string) string {
		answer := shell(t, host.kubeconfig, "why "+args).succeeds()
		wantNoGoNames(t, answer)
		return answer
	}
	kit.WantText(t, why(""), "Nothing is terminating or unready")

	// RBAC's refusal comes before the question, so only the host's audit log has it.
	env := &kcmenv.Environment{}
	attachTo(t, host.config, env)
	account, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "default", Name: "operator"})
	kit.Must(t, err)
	held := c.Add(kit.Held(kit.ConfigMap("default", "held")))
	c.Remove(held)
	kit.WantError(t, kit.NewClient(t, account).Update(t.Context(), held), "forbidden")
	kit.WantError(t, env.SetNodeReady(t.Context(), "node-1", true), `"kcmenv up --nodes 3"`)
	refuseUpdates(t, c)
	shop := c.Add(kit.Namespace("shop"))
	bound := c.Add(kit.BoundPod("shop", "db-0"))
	c.Remove(bound)
	c.Remove(shop)
	c.Add(kit.Deployment("default", "web", 2))

	kit.WantText(t, why(""), "What is stuck:", "Pod shop/db-0", "--finish-pod-deletion", "ConfigMap default/held", "no updates",
		"What is not ready:", "Deployment default/web: 0 of 2", "--nodes")
	if answer := why("-n shop"); strings.Contains(answer, "default/") || !strings.Contains(answer, "shop/db-0") {
		t.Errorf("want only the namespace shop in:\n%s", answer)
	}
	kit.WantText(t, why("ns/shop"), `namespace "shop" is still terminating`, "Pod shop/db-0", "KCM_FINISH_POD_DELETION")
	kit.WantText(t, why("Pod db-0 -n shop"), `pod "shop/db-0" is still terminating`)
	kit.WantText(t, why("cm/held"), kit.Finalizer, "default:operator may not update configmaps")
	kit.WantText(t, why("deployments.v1.apps/web"), "is not ready", "0 of 2", "KCM_NODES")
	kit.WantText(t, why("configmaps/canary"), "is not being deleted")
	kit.WantText(t, why("svc/kubernetes"), "is ready")
	whyWithFlags(t, host)
	shell(t, host.kubeconfig, "why pod/db-0").fails(`no Pod "db-0" in namespace "default"`, "-n")
	shell(t, host.kubeconfig, "why gizmo/x").fails(`serves no kind "gizmo"`)
	shell(t, host.kubeconfig, "why -n nowhere").fails(`no namespace "nowhere"`)

	// Another user has the kubeconfig, and still finds no host.
	dir := t.TempDir()
	kubeconfig := kit.WriteFile(t, filepath.Join(dir, "kubeconfig"), kit.ReadFile(t, host.kubeconfig))
	if other := asOrdinaryUser(t, dir, []string{"KUBECONFIG=" + kubeconfig}, "reset"); other.SysProcAttr != nil {
		other.fails("refusing to reset")
	}
	sockets := process.FindSockets(attach.Port(host.config))
	info, err := os.Stat(filepath.Dir(sockets[0]))
	if kit.Must(t, err); info.Mode().Perm() != 0o700 {
		t.Errorf("the socket's folder has the mode %s", info.Mode())
	}

	t.Run("on a cluster of the library's", func(t *testing.T) { whyElsewhere(t, sockets[0]) })
	c.WantPresent(held)
}

// whyWithFlags names a kubeconfig whose current context leads nowhere.
func whyWithFlags(t *testing.T, host upped) {
	kubeconfig, err := clientcmd.LoadFromFile(host.kubeconfig)
	kit.Must(t, err)
	kubeconfig.Contexts["wanted"] = kubeconfig.Contexts[kubeconfig.CurrentContext].DeepCopy()
	kubeconfig.Contexts["wanted"].Namespace = "shop"
	kubeconfig.Clusters["dead"] = &clientcmdapi.Cluster{Server: "https://127.0.0.1:1"}
	kubeconfig.Contexts[kubeconfig.CurrentContext].Cluster = "dead"
	path := filepath.Join(t.TempDir(), "kubeconfig")
	kit.Must(t, clientcmd.WriteToFile(*kubeconfig, path))

	kit.WantText(t, kcmenvCall(t, nil, "why", "pod/db-0", "--kubeconfig", path, "--context", "wanted").succeeds(), `pod "shop/db-0" is still terminating`)
	kcmenvCall(t, nil, "reset", "--kubeconfig", path).fails("127.0.0.1:1")
	shell(t, path, "reset --context absent").fails(`context "absent" does not exist`)
	shell(t, host.kubeconfig, "why --kubeconfig no-such-file").fails("no-such-file")
}

// whyElsewhere gives a cluster's port the socket of a host that has another cluster.
func whyElsewhere(t *testing.T, hostsSocket string) {
	foreign := &kcmenv.Environment{}
	c := kit.NewClient(t, kcmtest.Start(t, foreign))
	kubeconfig := kit.WriteFile(t, filepath.Join(t.TempDir(), "kubeconfig"), string(foreign.KubeConfig))
	guard, err := process.NewGuard(t.TempDir(), "")
	kit.Must(t, err)
	defer guard.Close()
	listener, err := guard.Listen(attach.Port(foreign.Config))
	kit.Must(t, err)
	kit.Must(t, listener.Close())
	kit.Must(t, os.Symlink(hostsSocket, listener.Addr().String()))

	c.Add(kit.Namespace("shop"))
	for _, name := range []string{"named", "unnamed"} {
		c.Remove(c.Add(kit.Held(kit.ConfigMap("shop", name))))
	}
	c.Remove(c.Add(kit.BoundPod("shop", "bound")))
	seen := refuseUpdates(t, c)
	c.Remove(kit.Namespace("shop"))
	for _, args := range []string{"why", "why namespace/shop"} {
		answer := shell(t, kubeconfig, args).succeeds()
		kit.WantText(t, answer, "shop/named", "shop/unnamed", "is that node's kubelet running?")
		wantNoGoNames(t, answer)
	}
	kit.WantText(t, shell(t, kubeconfig, "why cm/named -n shop").succeeds(), "no updates")
	if !slices.Equal(seen.Lines("named"), []string{"named"}) {
		t.Errorf("made dry runs on %q, want one, on the object that was named", seen)
	}

	shell(t, kubeconfig, "reset").fails("refusing to reset", attach.Port(foreign.Config))
	env := withWebhooks("stays")
	attachTo(t, foreign.Config, env)
	kit.WantError(t, env.Reset(t.Context()), "refusing")
	kit.WantError(t, env.ControllerManager.PauseGC(), "existing")
	kit.Must(t, env.Stop())
	c.WantPresent(&admissionv1.ValidatingWebhookConfiguration{ObjectMeta: kit.Meta("", "stays")}, &corev1.ConfigMap{ObjectMeta: kit.Meta("default", "canary")})
}
