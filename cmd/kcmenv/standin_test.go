//go:build unix

package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	certutil "k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// realRelease publishes a release that runs.
func realRelease(t *testing.T) (mirror *kit.Mirror, store string, env []string) {
	mirror, store, env = mirrored(t)
	mirror.Publish(t, kit.RealVersion(t), kit.Wrappers("etcd", "kube-apiserver", "kubectl", kit.Manager))
	return mirror, store, env
}

func TestUseInject(t *testing.T) {
	t.Parallel()
	_, store, env := mirrored(t, "1.34.1")
	program := kit.WriteFile(t, filepath.Join(t.TempDir(), "temporary"), kit.ReadFile(t, self(t)))
	dir := newCall(t, program, env, "use", "--inject", "-p", "path").succeeds()
	if again := newCall(t, program, env, "use", "--inject", "-p", "path", "-i").succeeds(); again != dir || strings.HasPrefix(dir, filepath.Join(store, "k8s")) {
		t.Errorf("printed %s and then %s, want one folder outside the store's k8s", dir, again)
	}
	if plain := kcmenvCall(t, env, "use", "-p", "path").succeeds(); plain != folderOf(store, "1.34.1") {
		t.Errorf("without the flag, printed %s", plain)
	}
	wantFourBinaries(t, folderOf(store, "1.34.1"))

	// The program goes, as after "go run", and the store moves, as a CI cache may.
	moved := filepath.Join(t.TempDir(), "moved")
	kit.Must(t, os.Remove(program))
	kit.Must(t, os.Rename(store, moved))
	dir = strings.Replace(dir, store, moved, 1)
	for _, name := range []string{"etcd", "kube-apiserver", "kubectl", kit.Manager} {
		kit.WantText(t, newCall(t, filepath.Join(dir, name), env, "--version").succeeds(), "1.34.1")
	}
	copied := filepath.Join(t.TempDir(), "etcd")
	kit.Must(t, os.Link(filepath.Join(dir, "kube-apiserver"), copied))
	newCall(t, copied, env, "--version").fails("is a stand-in", "do not copy it")

	kcmenvCall(t, env, "cleanup", "--bin-dir", moved).succeeds()
	if left := kit.Entries(t, filepath.Dir(dir)); len(left) > 0 {
		t.Errorf("cleanup left %q", left)
	}
}

func freePort(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Must(t, err)
	defer listener.Close()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}

// TestOtherLauncher does as fabric8's Java launcher does. It asks for no help, passes
// "--name value", brings its own certificate and users, and stops with SIGKILL.
func TestOtherLauncher(t *testing.T) {
	t.Parallel()
	_, _, env := realRelease(t)
	standIns := kcmenvCall(t, env, "use", kit.RealVersion(t), "--inject", "-p", "path").succeeds()
	tmp, dir, etcdURL, port := t.TempDir(), t.TempDir(), "http://127.0.0.1:"+freePort(t), freePort(t)
	env = append(env, "TMPDIR="+tmp, "KUBEBUILDER_ASSETS=", "KCM_CONTROLLERS=+serviceaccount")
	file := func(name string, content []byte) string {
		return kit.WriteFile(t, filepath.Join(dir, name), string(content))
	}
	certificate, key, err := certutil.GenerateSelfSignedCertKey("api.example.com", nil, nil)
	kit.Must(t, err)
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	kit.Must(t, err)
	config := &rest.Config{Host: "https://127.0.0.1:" + port, BearerToken: "secret", TLSClientConfig: rest.TLSClientConfig{CAData: certificate, ServerName: "api.example.com"}}

	etcd := newCall(t, filepath.Join(standIns, "etcd"), env, "--data-dir", filepath.Join(dir, "data"), "--unsafe-no-fsync",
		"--listen-client-urls", etcdURL, "-advertise-client-urls", etcdURL, "--listen-peer-urls", "http://127.0.0.1:0", "-heartbeat-interval", "50").begin()
	serve := func(more ...string) (*call, kit.Client) {
		server := newCall(t, filepath.Join(standIns, "kube-apiserver"), env, append([]string{
			"--etcd-servers", etcdURL, "--bind-address", "127.0.0.1", "--secure-port", "1", "--secure-port", port, "--allow-privileged", "--authorization-mode", "RBAC",
			"--tls-cert-file", file("tls.crt", certificate), "--tls-private-key-file", file("tls.key", key),
			"--token-auth-file", file("tokens", []byte("secret,theirs,1,system:masters\n")), "--service-cluster-ip-range", "10.0.0.0/24",
			"--service-account-issuer", "https://localhost", "--service-account-key-file", file("sa.key", signingKey), "--service-account-signing-key-file", file("sa.key", signingKey),
		}, more...)...).begin()
		kit.Eventually(t, func() error {
			return kubernetes.NewForConfigOrDie(config).RESTClient().Get().AbsPath("/readyz").Do(t.Context()).Error()
		})
		return server, kit.NewClient(t, config)
	}

	// Its own audit log is written only as the server stops, which an open watch must not prevent.
	policy := file("policy", []byte("apiVersion: audit.k8s.io/v1\nkind: Policy\nrules: [{level: Metadata, users: [theirs]}]"))
	server, c := serve("--audit-policy-file", policy, "--audit-log-path", filepath.Join(dir, "audit"),
		"--audit-log-mode", "batch", "--audit-log-batch-max-wait", "1h", "--audit-log-batch-max-size", "10000")
	c.Cascade("default")
	watch, err := kubernetes.NewForConfigOrDie(config).CoreV1().Secrets("").Watch(t.Context(), metav1.ListOptions{})
	kit.Must(t, err)
	defer watch.Stop()
	kit.Must(t, server.Process.Signal(syscall.SIGTERM))
	server.succeeds()
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "audit")), "child-of-owner-")
	kit.WantText(t, server.stderr.String(), "Serving securely on")

	server, c = serve()
	c.Add(kit.Namespace("new"))
	kit.Eventually(t, func() error {
		return kit.Unless(c.Exists(&corev1.ServiceAccount{ObjectMeta: kit.Meta("new", "default")}), "KCM_CONTROLLERS was not heeded")
	})
	invented := kit.ConfigMap("new", "invented")
	invented.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: "1234"}}
	c.AwaitGone(c.Add(invented))
	server.stderr.AwaitLine(t, "new/invented", "never existed", "create a real owner")

	// A manager that runs alone leaves the collector to the stand-in, and can still pause it.
	var alone kcmenv.ControllerManager
	kit.Must(t, alone.Start(t.Context(), config))
	kit.Must(t, alone.PauseGC())
	if running := kit.Processes(t, tmp, "garbage-collector"); len(running) > 0 {
		t.Errorf("a collector still runs: %v", running)
	}
	kit.Must(t, alone.Stop())
	c.Cascade("default")

	for _, standIn := range []*call{server, etcd} {
		kit.Must(t, standIn.Process.Kill())
		standIn.status()
	}
	kit.Eventually(t, func() error {
		running := kit.Processes(t, dir)
		return kit.Unless(len(running) == 0, "still running: %v", running)
	})
	kit.Eventually(t, func() error { return kit.Leftovers(t, tmp) })
}

func TestFolderOfStandInsShowsErrors(t *testing.T) {
	t.Parallel()
	_, _, env := mirrored(t, "1.34.1")
	standIns := kcmenvCall(t, env, "use", "--inject", "-p", "path").succeeds()
	env = append(env, "KUBEBUILDER_ASSETS="+standIns, "KCM_NODES=several", "TMPDIR="+t.TempDir())
	newCall(t, filepath.Join(standIns, "kube-apiserver"), env, "--help").fails(`KCM_NODES: "several" is not a number`)
	// Only there can a process reach the standard error of its parent.
	if runtime.GOOS == "linux" {
		kcmenvCall(t, env, asLauncher, "x").fails(`KCM_NODES: "several" is not a number`)
	}
}

func TestLauncherThatIsGoneBeforeItsStandInHasStarted(t *testing.T) {
	t.Parallel()
	mirror, _, env := mirrored(t)
	files, tmp := kit.Scripts("1.34.1"), t.TempDir()
	files["etcd"] = append(files["etcd"], `[ "$1" = --version ] || while :; do sleep 1; done`...)
	mirror.Publish(t, "1.34.1", files)
	etcd := filepath.Join(kcmenvCall(t, env, "use", "--inject", "-p", "path").succeeds(), "etcd")
	// The subshell waits until its parent has gone, and only then becomes the stand-in.
	launcher := newCall(t, "sh", append(env, "TMPDIR="+tmp), "-c", `(while kill -0 $$; do sleep 0.01; done; exec "$0" --name "$1") >/dev/null 2>&1 &`, etcd, tmp)
	launcher.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	launcher.succeeds()
	kit.Eventually(t, func() error { return kit.Leftovers(t, tmp) })
}
