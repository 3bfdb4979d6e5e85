package kcmenv_test

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/url"
	"path/filepath"
	"strings"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func listeningOn(address string) *kcmenv.Environment {
	env := &kcmenv.Environment{}
	env.ControlPlane.GetAPIServer().Address = address
	return env
}

func TestFleetOnSeveralAddresses(t *testing.T) {
	outside := stock.client(t).Add(kit.ConfigMap("default", "outside"))
	tmp := ownTemp(t)
	byFlag := &kcmenv.Environment{}
	byFlag.ControlPlane.GetAPIServer().Configure().Set("bind-address", "127.0.0.2")
	hooks := kcmenv.WebhookInstallOptions{ValidatingWebhooks: []*admissionv1.ValidatingWebhookConfiguration{validatingWebhook("shared", []string{"pods"}, admissionv1.Create)}}
	fleet := kcmenv.Fleet{
		"hub": {ControllerManager: controllers("+accounts")}, "east": listeningOn("127.0.0.2"), "west": listeningOn("::1"), "south": byFlag,
		"outside": {UseExistingCluster: ptr.To(true), Config: stock.env.Config},
	}
	fleet["east"].WebhookInstallOptions, fleet["west"].WebhookInstallOptions = hooks, hooks
	_, err := fleet.KubeConfig()
	kit.WantError(t, err, "has not been started")
	kit.Must(t, fleet.Start(t.Context()))
	t.Cleanup(func() { kit.Must(t, fleet.Stop()) })

	content, err := fleet.KubeConfig()
	kit.Must(t, err)
	kubeconfig, err := clientcmd.Load(content)
	kit.Must(t, err)
	if kubeconfig.CurrentContext != "east" || len(kubeconfig.Contexts) != len(fleet) {
		t.Errorf("got %d contexts with %q current", len(kubeconfig.Contexts), kubeconfig.CurrentContext)
	}
	addresses := map[string]string{"east": "127.0.0.2", "south": "127.0.0.2", "west": "::1"}
	for name := range fleet {
		config, err := clientcmd.NewNonInteractiveClientConfig(*kubeconfig, name, nil, nil).ClientConfig()
		kit.Must(t, err)
		server, err := url.Parse(config.Host)
		kit.Must(t, err)
		if want := cmp.Or(addresses[name], "127.0.0.1"); server.Hostname() != want {
			t.Errorf("%s is at %s, want %s", name, server.Host, want)
		}
		c := kit.NewClient(t, config)
		c.Cascade("default")
		hasAccount, isOutside := c.Exists(&corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")}), c.Exists(outside)
		if hasAccount != (name == "hub") || isOutside != (name == "outside") {
			t.Errorf("the context %s leads to another cluster", name)
		}
	}

	kit.Must(t, fleet["south"].Stop())
	kit.NewClient(t, fleet["east"].Config).Cascade("default")

	// Members that attach find their own contexts.
	kit.Setenv(t, "USE_EXISTING_CLUSTER=true", "KUBECONFIG="+kit.WriteFile(t, filepath.Join(filepath.Dir(tmp), "kubeconfig"), string(content)))
	attached := kcmenv.Fleet{"hub": {}, "west": {}}
	kit.Must(t, errors.Join(attached.Start(t.Context()), attached.Stop()))
	for name, env := range attached {
		kit.WantText(t, fleet[name].Config.Host, env.Config.Host)
		_, err := env.Start()
		kit.Must(t, errors.Join(err, env.Stop()))
		kit.WantText(t, fleet[name].Config.Host, env.Config.Host)
	}
	kit.WantError(t, kcmenv.Fleet{"hub": {}, "absent": {}}.Start(t.Context()), `context "absent" does not exist`)
	kit.Must(t, errors.Join(fleet.Stop(), kit.Leftovers(t, tmp)))
	stock.client(t).Remove(outside)
}

func TestFleetFailureLeavesNothingRunning(t *testing.T) {
	tmp := ownTemp(t)
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Must(t, err)
	defer taken.Close()
	broken := &kcmenv.Environment{}
	_, broken.ControlPlane.GetAPIServer().Port, _ = net.SplitHostPort(taken.Addr().String())
	go func() {
		for conn, err := taken.Accept(); err == nil; conn, err = taken.Accept() {
			conn.Close()
		}
	}()
	kit.WantError(t, kcmenv.Fleet{"fine": {}, "broken": broken}.Start(t.Context()), `cluster "broken"`, "address already in use")
	kit.Must(t, kit.Leftovers(t, tmp))
}

func TestUnusableFleets(t *testing.T) {
	many, twice := kcmenv.Fleet{}, &kcmenv.Environment{}
	for i := range 65 {
		many[fmt.Sprint("c", i)] = &kcmenv.Environment{}
	}
	for want, fleet := range map[string]kcmenv.Fleet{
		"has 0 clusters":           nil,
		"from 1 to 64":             many,
		`"east" is nil`:            {"hub": {}, "east": nil},
		`name "" is unusable`:      {"": {}},
		`name "../up" is unusable`: {"../up": {}},
		`name "a b" is unusable`:   {"a b": {}},
		`"a" and "b" share`:        {"a": twice, "b": twice},
		"IP address of this":       {"far": listeningOn("not an address")},
	} {
		kit.WantError(t, fleet.Start(t.Context()), want)
		kit.Must(t, fleet.Stop())
	}
}

func TestExistingCluster(t *testing.T) {
	standIn, c := resettable.takeNow(t)
	tmp, store := ownTemp(t), filepath.Join(t.TempDir(), "store")
	kit.Setenv(t, "USE_EXISTING_CLUSTER=True", "KUBEBUILDER_ASSETS=", "KCM_BIN_DIR="+store,
		"KUBECONFIG="+kit.WriteFile(t, filepath.Join(t.TempDir(), "kubeconfig"), string(standIn.KubeConfig)))
	hook := validatingWebhook("existing", []string{"limitranges"}, admissionv1.Create)
	env := &kcmenv.Environment{
		CRDInstallOptions:     kcmenv.CRDInstallOptions{CRDs: []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Gizmo")}, CleanUpAfterUse: true},
		WebhookInstallOptions: kcmenv.WebhookInstallOptions{ValidatingWebhooks: []*admissionv1.ValidatingWebhookConfiguration{hook}},
		FastNamespaceDeletion: true, FinishPodDeletion: true,
	}
	kcmtest.Start(t, env)
	var alone kcmenv.ControllerManager
	kit.Must(t, alone.Start(t.Context(), env.Config))
	if running, fetched := kit.Processes(t, tmp, "--kubeconfig"), kit.Entries(t, store); len(running)+len(fetched) > 0 {
		t.Errorf("started %v and fetched %v, want neither", running, fetched)
	}
	c.WantPresent(hook, kit.CRD("Gizmo"))
	kit.WantError(t, env.Reset(t.Context()), "refusing")
	_, err := env.Denials()
	kit.WantError(t, err, "cannot be observed")

	pod := c.Add(kit.BoundPod("default", "unforced"))
	c.Remove(pod)
	var ns string
	t.Run("namespace", func(t *testing.T) {
		ns = kcmtest.Namespace(t, env)
		c.WantPresent(&corev1.ServiceAccount{ObjectMeta: kit.Meta(ns, "default")})
		owner := kit.NewClient(t, operator(t, env, ns, grant(t, "role", `{apiGroups: ["*"], resources: [gizmos], verbs: ["*"]}`))).Add(kit.Custom("Gizmo", ns, "owner"))
		child := c.Add(kit.ConfigMap(ns, "child"), owner)
		c.Remove(owner)
		kit.Must(t, env.WaitForDeletion(t.Context(), child))
	})
	c.WantGone(kit.Namespace(ns))
	logged.AwaitLine(t, "namespace controller: finalizer removed", ns)
	if forced := logged.Lines("FastNamespaceDeletion", ns); len(forced) > 0 {
		t.Errorf("the namespace was forced: %s", strings.Join(forced, "\n"))
	}
	kit.WantError(t, env.WaitForDeletion(kit.Within(t, time.Millisecond), pod), "no kubelet has confirmed")

	// What RBAC refuses our dry runs is no cause, even where a name sounds like one.
	guest := &kcmenv.Environment{Config: operator(t, standIn, "default", grant(t, "role", `{apiGroups: [""], resources: [namespaces, configmaps], verbs: [get]}`))}
	kcmtest.Start(t, guest)
	err = guest.WaitForDeletion(kit.Within(t, time.Millisecond), c.Add(kit.ConfigMap("default", "webhook-settings")))
	if kit.WantError(t, err, "nobody has deleted it"); strings.Contains(err.Error(), "forbidden") {
		t.Errorf("a refused dry run is given as a cause: %v", err)
	}

	kit.Must(t, errors.Join(guest.Stop(), env.Stop(), kit.Leftovers(t, tmp)))
	c.AwaitGone(kit.CRD("Gizmo"))

	gone := &rest.Config{Host: "https://127.0.0.1:1"}
	_, err = (&kcmenv.Environment{Config: gone}).Start()
	kit.WantError(t, err, "reach the existing cluster at "+gone.Host)
}
