//go:build unix

package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/yaml"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func crdFile(t *testing.T, kind string) string {
	crd := kit.CRD(kind)
	crd.APIVersion, crd.Kind = "apiextensions.k8s.io/v1", "CustomResourceDefinition"
	manifest, err := yaml.Marshal(crd)
	kit.Must(t, err)
	return kit.WriteFile(t, filepath.Join(t.TempDir(), "crd.yaml"), string(manifest))
}

func TestRun(t *testing.T) {
	t.Parallel()
	dir, tmp := t.TempDir(), t.TempDir()
	users := kit.WriteFile(t, filepath.Join(dir, "users-kubeconfig"), "the user's own")
	c := kcmenvCall(t, []string{"TMPDIR=" + tmp, "KUBECONFIG=" + users, "USE_EXISTING_CLUSTER=true"},
		"run", "--cluster", "hub", "--cluster", "east", "--controllers", "+accounts", "--nodes", "2", "--fast-namespace-deletion", "--finish-pod-deletion", "--bind-address", "127.0.0.2",
		"--crds", crdFile(t, "Widget"), "--logs", filepath.Join(dir, "logs"), "--",
		"sh", "-ec", `kubectl config current-context; kubectl version --client; kubectl cluster-info
			kubectl --context east get -o name crds,serviceaccounts
			kubectl create namespace "$(cat)"; kubectl delete namespace piped
			kubectl --context east create deployment web --image none; kubectl --context east rollout status deployment web; kubectl get -o name nodes
			kubectl run bound --image none --overrides '{"spec":{"nodeName":"gone"}}'; kubectl delete pod bound
			kubectl --context east run stuck --image none --overrides '{"metadata":{"finalizers":["example.com/x"]}}'; kubectl --context east delete --wait=false pod stuck
			ls -l "$KUBECONFIG"; exit 42`)
	c.Stdin = strings.NewReader("piped")
	if status := c.status(); status != 42 {
		t.Fatalf("exited with %d:\n%s", status, &c.stderr)
	}
	kit.WantText(t, c.stdout.String(), "hub\n", "v"+kit.RealVersion(t), "https://127.0.0.2:", "widgets."+kit.Group, "serviceaccount/default", "successfully rolled out", "node/node-2", "-rw-------")
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "logs", "hub", "actions.log")), "FastNamespaceDeletion: namespaces piped")
	kit.WantText(t, c.stderr.String(), "left cluster east\nWhat is stuck:\n  Pod default/stuck: finalizer")
	if strings.Contains(c.stderr.String(), "piped") {
		t.Errorf("the deletion log is mixed into the command's output:\n%s", &c.stderr)
	}
	kit.WantText(t, kit.ReadFile(t, users), "the user's own")
	kit.Must(t, kit.Leftovers(t, tmp))
}

func TestRunPassesSignalsOn(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	// The command uses the cluster after the signal, and then dies of another.
	c := kcmenvCall(t, []string{"TMPDIR=" + tmp}, "run", "sh", "-c",
		`trap 'kubectl get -o name namespace default; kill -s KILL $$' TERM; echo waiting; while :; do sleep 0.1; done`).begin()
	c.stdout.AwaitLine(t, "waiting")
	kit.Must(t, c.Process.Signal(syscall.SIGTERM))
	if status := c.status(); status != 128+int(syscall.SIGKILL) {
		t.Errorf("exited with %d:\n%s", status, &c.stderr)
	}
	kit.WantText(t, c.stdout.String(), "namespace/default")
	kit.Must(t, kit.Leftovers(t, tmp))
}

func TestFailedStartLeavesItsLogs(t *testing.T) {
	t.Parallel()
	logs := t.TempDir()
	etcd := kit.WriteFile(t, filepath.Join(t.TempDir(), "etcd"), "#!/bin/sh\necho out of order\nexit 3")
	kcmenvCall(t, []string{"TEST_ASSET_ETCD=" + etcd}, "run", "--logs", logs, "true").fails("etcd exited (exit status 3)")
	kit.WantText(t, kit.ReadFile(t, filepath.Join(logs, strings.Join(kit.Entries(t, logs), ""), "etcd.log")), "out of order")
}

func TestUp(t *testing.T) {
	t.Parallel()
	mirror, _, env := realRelease(t)
	version := kit.RealVersion(t)
	tmp, path := t.TempDir(), filepath.Join(t.TempDir(), "new folder", "kubeconfig")
	up := func() *call {
		c := kcmenvCall(t, append(env, "TMPDIR="+tmp), "up", "--kubeconfig", path, "--k8s-version", version).begin()
		if line := c.stdout.AwaitLine(t, ""); line != "export KUBECONFIG='"+path+"'" {
			t.Fatalf("printed %q", line)
		}
		config, err := clientcmd.BuildConfigFromFlags("", path)
		kit.Must(t, err)
		kit.NewClient(t, config).Cascade("default")
		return c
	}

	// A killed run leaves its kubeconfig, which the next one knows for its own.
	killed := up()
	newCall(t, filepath.Join(kit.Assets(), "kubectl"), nil, "--kubeconfig", path, "config", "set-context", "--current", "--namespace", "edited").succeeds()
	kit.Must(t, killed.Process.Kill())
	killed.status()
	kit.Eventually(t, func() error { return kit.Leftovers(t, tmp) })

	// The file of one that still runs is the only way into its cluster.
	c := up()
	credentials := kit.ReadFile(t, path)
	kcmenvCall(t, env, "run", "--kubeconfig", path, "--k8s-version", version, "true").fails("is still running", path)
	if kit.ReadFile(t, path) != credentials {
		t.Error("a second run changed the first one's kubeconfig")
	}
	kit.Must(t, c.Process.Signal(syscall.SIGINT))
	c.succeeds()
	kit.Must(t, kit.Leftovers(t, tmp))
	if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) || mirror.Requests(kit.Manager) != 1 {
		t.Errorf("got %v and %d downloads, want the kubeconfig gone and one", err, mirror.Requests(kit.Manager))
	}
}
