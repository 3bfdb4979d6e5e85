package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func onePID(t testing.TB, parts ...string) int {
	t.Helper()
	pids := slices.Collect(maps.Keys(kit.Processes(t, parts...)))
	if len(pids) != 1 {
		t.Fatalf("found the processes %v for %q, want one", pids, parts)
	}
	return pids[0]
}

func killOne(t *testing.T, parts ...string) {
	t.Helper()
	p, err := os.FindProcess(onePID(t, parts...))
	kit.Must(t, err)
	kit.Must(t, p.Kill())
}

// checkDeathOfTheControllerManager ends by stopping the environment.
func checkDeathOfTheControllerManager(t *testing.T, env *kcmenv.Environment) {
	killOne(t, runDir(env), "--controllers=garbage-collector")
	killOne(t, runDir(env), "--controllers=namespace")
	logged.AwaitLine(t, "has died; no garbage will be collected", "signal: killed")
	logged.AwaitLine(t, "has died; namespaces", "signal: killed")

	c := kit.NewClient(t, env.Config)
	owner, namespace := c.Add(kit.ConfigMap("default", "owner")), c.Add(kit.Namespace("shop"))
	c.Remove(owner, foreground)
	c.Remove(namespace)
	wantStuck(t, env, owner, "the garbage collector is dead: kube-controller-manager-gc exited (signal: killed)")
	wantStuck(t, env, namespace, "the namespace controller is dead")
	kit.WantError(t, env.ControllerManager.ResumeGC(t.Context()), "exited")
	kit.WantError(t, env.Stop(), "kube-controller-manager exited (signal: killed)", "kube-controller-manager-gc exited (signal: killed)")
	kit.Must(t, env.Stop())
}

func TestCallersFlagsWinAndCarryOver(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	auditLog := filepath.Join(dir, "audit.log")
	policy := kit.WriteFile(t, filepath.Join(dir, "policy.yaml"), "apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, verbs: [delete]}]")
	var managerLog kit.Buffer
	env := &kcmenv.Environment{FastNamespaceDeletion: true, ControllerManager: kcmenv.ControllerManager{Err: &managerLog}}
	env.ControllerManager.Configure().Set("kube-api-qps", "77").Append("controllers", "serviceaccount")
	server := env.ControlPlane.GetAPIServer().Configure().Set("audit-log-path", auditLog).Set("audit-policy-file", policy)
	carried := []string{"--kube-api-qps=77", "--feature-gates=ContextualLogging=false"}
	server.Set("feature-gates", "ContextualLogging=false")
	// Emulation of an older version came with 1.32.
	if v := version.MustParse(kit.RealVersion(t)); v.Minor() >= 32 {
		emulated := fmt.Sprintf("1.%d", v.Minor()-1)
		server.Set("emulated-version", emulated)
		carried = append(carried, "--emulated-version="+emulated)
	}
	c := start(t, env)

	if got := kit.Processes(t, append(carried, runDir(env), kit.Manager)...); len(got) != 2 {
		t.Errorf("got %v, want both processes to have %v", got, carried)
	}
	c.WantPresent(&corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")})
	c.Cascade("default")
	kit.Eventually(t, func() error {
		return kit.Unless(strings.Contains(kit.ReadFile(t, auditLog), `"user":{"username":"`+kube.CollectorUser+`"`), "the audit log does not name the collector")
	})
	managerLog.AwaitLine(t, "Proceeding to collect garbage")
	_, err := env.Denials()
	kit.WantError(t, err, "cannot be observed", "audit flags")

	namespace := c.Add(kit.Namespace("unaudited"))
	c.Remove(namespace)
	logged.AwaitLine(t, "FastNamespaceDeletion: finalizer removed", "namespaces unaudited")
}

func TestControllerManagerRunsAlone(t *testing.T) {
	t.Parallel()
	plain := &envtest.Environment{}
	// This server is as slow as ours to establish a CRD, so nothing could be quicker by luck.
	plain.ControlPlane.GetAPIServer().Configure().Set("apiserver-count", "2")
	config, err := plain.Start()
	kit.Must(t, err)
	defer func() { kit.Must(t, plain.Stop()) }()
	c := kit.NewClient(t, config)

	var manager kcmenv.ControllerManager
	kit.WantError(t, manager.Start(t.Context(), nil), "config is nil")
	for range 2 {
		kit.Must(t, manager.Start(t.Context(), config))
		kit.WantError(t, manager.Start(t.Context(), config), "already running")
		c.Cascade("default")
		kit.Must(t, errors.Join(manager.Stop(), manager.Stop()))
	}
	kit.WantError(t, manager.PauseGC(), "not started")

	// This one hangs while it is asked for its version.
	hanging := kcmenv.ControllerManager{Path: kit.WriteFile(t, filepath.Join(t.TempDir(), "hangs"), "#!/bin/sh\ntouch \"$0.asked\"\nexec sleep 600")}
	asked, failed := hanging.Path+".asked", make(chan error)
	go func() { failed <- hanging.Start(t.Context(), config) }()
	kit.Eventually(t, func() error {
		_, err := os.Stat(asked)
		return err
	})
	kit.Must(t, hanging.Stop())
	kit.WantError(t, <-failed, context.Canceled.Error())

	// Controllers that would be skipped in silence.
	for name, want := range map[string]string{
		"serviceaccount-token": "--service-account-private-key-file",
		"csrsigning":           "--cluster-signing-cert-file",
		"storage-version-gc":   "needs the feature gates",
		"service-lb":           "service-lb",
	} {
		manager := controllers("+" + name)
		err := manager.Start(t.Context(), config)
		kit.Must(t, manager.Stop())
		kit.WantError(t, err, want)
	}
	manager = controllers("+storage-version-gc")
	manager.Configure().Set("feature-gates", "StorageVersionAPI=true,APIServerIdentity=true")
	err = manager.Start(t.Context(), config)
	kit.Must(t, manager.Stop())
	kit.WantError(t, err, "storageversion-garbage-collector-controller", "does not serve", "--runtime-config")

	manager = kcmenv.ControllerManager{}
	manager.Configure().Set("enable-garbage-collector", "false")
	kit.WantError(t, manager.Start(t.Context(), config), "skipped garbage-collector-controller", "-gc")

	manager = controllers("+accounts")
	kit.Must(t, manager.Start(t.Context(), config))
	c.WantPresent(&corev1.ServiceAccount{ObjectMeta: kit.Meta("default", "default")})

	// Another cluster's CRDs are left to its API server.
	start(t, &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: config})
	if crd, _ := awaitVerdict(t, config, kit.CRD("Foreign")); !kit.DelaysCreates(crd) {
		t.Error("the CRD's condition was written by kcmenv")
	}
	kit.Must(t, manager.Stop())
}

func TestControllersWithAccountsOfTheirOwn(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	env.ControllerManager.Configure().Set("use-service-account-credentials", "true")
	c := start(t, env)
	account := &corev1.ServiceAccount{ObjectMeta: kit.Meta("kube-system", "namespace-controller")}
	c.WantPresent(account)
	kit.Must(t, env.Reset(t.Context()))
	c.WantPresent(account)

	namespace := c.Add(kit.Namespace("credentials"))
	c.Add(kit.ConfigMap("credentials", "cart"))
	c.Remove(namespace)
	logged.AwaitLine(t, "namespace controller: deleted", "configmaps credentials/cart")

	t.Run("their death is reported", func(t *testing.T) { checkDeathOfTheControllerManager(t, env) })
}

func TestManagerAloneWarnsOfVariablesThatItCannotHonour(t *testing.T) {
	stock.client(t)
	kit.Setenv(t, "KCM_CONTROLLERS=none", "KCM_NODES=1", "KCM_FAST_NAMESPACE_DELETION=true", "KCM_FINISH_POD_DELETION=true")
	var manager kcmenv.ControllerManager
	kit.Must(t, manager.Start(t.Context(), stock.env.Config))
	for _, variable := range []string{"KCM_NODES", "KCM_FAST_NAMESPACE_DELETION", "KCM_FINISH_POD_DELETION"} {
		kit.WantText(t, logged.String(), variable+" does nothing for a ControllerManager that runs alone")
	}
}

func TestNoControllerStartsOnAnExistingCluster(t *testing.T) {
	t.Parallel()
	stock.client(t)
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: stock.env.Config}
	start(t, env)
	kit.Must(t, env.ControllerManager.Stop())
	kit.WantError(t, env.ControllerManager.Start(t.Context(), env.Config), "refusing", "existing cluster", "UseExistingCluster")
}
