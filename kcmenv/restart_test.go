package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// Each launch is guarded through envtest's unexported state, so this also runs on the newest controller-runtime.
func TestDriftInLaunches(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	start(t, env)
	server := env.ControlPlane.APIServer
	kit.Must(t, errors.Join(server.Stop(), server.Start()))
	if guards := kit.Processes(t, runDir(env), "guard-kube-apiserver"); len(guards) != 1 {
		t.Errorf("got the wrappers %v after a restart, want one", guards)
	}

	// The test hears of this failure from its own call, so Stop must not repeat it.
	kit.Must(t, server.Stop())
	server.Configure().Set("drifted-flag", "1")
	kit.WantError(t, server.Start(), "stopped unexpectedly")
	logged.AwaitLine(t, "kube-apiserver has died", "unknown flag: --drifted-flag")
	kit.Must(t, env.Stop())
}

func TestPartsRestartAnyNumberOfTimes(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{FastNamespaceDeletion: true, ControllerManager: controllers("+csrsigning")}
	c := start(t, env)
	plane := &env.ControlPlane
	server, etcd := plane.APIServer, plane.Etcd
	for i, part := range []interface {
		Start() error
		Stop() error
	}{server, etcd, plane} {
		// With the controllers' watches open, a graceful stop would time out.
		kit.Must(t, part.Stop())
		if server.Path != filepath.Join(kit.Assets(), "kube-apiserver") || etcd.Path != filepath.Join(kit.Assets(), "etcd") || server.Err != nil || etcd.Err != nil {
			t.Errorf("the fields read %s, %s, %v and %v, want the real binaries and no writers", server.Path, etcd.Path, server.Err, etcd.Err)
		}
		kit.Must(t, part.Start())

		name := fmt.Sprint("outage-", i)
		kit.Eventually(t, func() error { return c.Get(t.Context(), client.ObjectKey{Name: "default"}, &corev1.Namespace{}) })
		owner := c.Add(kit.ConfigMap("default", name))
		c.Add(kit.CRD(fmt.Sprint("Outage", i)))
		child := c.Add(kit.Custom(fmt.Sprint("Outage", i), "default", "child"), owner)
		c.Remove(owner, orphan)
		c.AwaitGone(owner)
		if !c.Exists(child) || len(child.GetOwnerReferences()) > 0 {
			t.Errorf("after outage %d, the child of a new kind was not orphaned: %v", i, child)
		}
		claim := c.Add(kit.Claim(c.Add(kit.Namespace(name)).GetName(), "data"))
		c.Remove(claim)
		c.AwaitGone(claim)
		c.Remove(kit.Namespace(name))
		logged.AwaitLine(t, "FastNamespaceDeletion: finalizer removed", name)
	}
	checkSigning(t, env, c, "after-restarts")
	_, err := env.Denials()
	kit.Must(t, errors.Join(err, env.Stop()))
}

// Both of these pass under plain envtest.
func TestLopsidedRestarts(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	start(t, env)
	kit.Must(t, env.ControlPlane.Stop())
	c := start(t, env)

	// This launches a second etcd, which exits, while the first answers its health check.
	kit.Must(t, env.ControlPlane.APIServer.Stop())
	kit.Eventually(t, env.ControlPlane.Start)
	c.Cascade("default")
	kit.Must(t, env.Stop())
}

func TestAnEarlyExitIsRetriedAndTheManagerComesBackAsItWas(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{ControllerManager: controllers("+accounts", "+csrsigning")}
	env.ControllerManager.Path = unreliable(t, kit.Manager, "exit 1")
	env.ControlPlane.Etcd = &kcmenv.Etcd{Path: unreliable(t, "etcd", "exit 1")}
	env.ControlPlane.GetAPIServer().Path = unreliable(t, "kube-apiserver", "kill -s KILL $$")
	env.ControlPlane.GetAPIServer().Configure().Set("feature-gates", "ContextualLogging=false")
	c := start(t, env)
	commandLines := func() []string { return slices.Sorted(maps.Values(kit.Processes(t, runDir(env), "--controllers="))) }
	before := commandLines()
	for range 2 {
		kit.Must(t, env.ControllerManager.Stop())
		wantStuck(t, env, c.Add(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
			Namespace: "default", GenerateName: "while-stopped-", OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "none", UID: "came-back"}},
		}}), "the garbage collector is off")
		kit.Must(t, env.ControllerManager.Start(t.Context(), env.Config))
		if after := commandLines(); len(after) != 2 || !slices.Equal(after, before) {
			t.Errorf("the processes were %q, and are now %q", before, after)
		}
	}
	kit.WantError(t, env.ControllerManager.Start(t.Context(), env.Config), "already running")
	logged.AwaitLine(t, "garbage collector: deleted", "while-stopped-", "came-back")
	checkSigning(t, env, c, "came-back")
	c.Remove(c.Add(kit.Namespace("came-back")))
	logged.AwaitLine(t, "namespace controller: finalizer removed", "came-back")
	dir := runDir(env)
	kit.Must(t, env.Stop())
	if left := kit.Processes(t, dir); len(left) > 0 {
		t.Errorf("Stop left %v", left)
	}
}

func TestAddressesAreKeptWhileTheyAreFree(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	start(t, env)
	server, hooks := env.ControlPlane.APIServer, &env.WebhookInstallOptions
	addresses := func() []string {
		return []string{server.HostPort(), env.ControlPlane.Etcd.URL.Host, net.JoinHostPort(hooks.LocalServingHost, strconv.Itoa(hooks.LocalServingPort))}
	}
	first, port := addresses(), server.Port
	kit.Must(t, env.Stop())
	server.Port = port
	start(t, env)
	if got := addresses(); !slices.Equal(got, first) {
		t.Errorf("got the addresses %v, want %v again", got, first)
	}

	kit.Must(t, env.Stop())
	for _, address := range first {
		squatter, err := net.Listen("tcp", address)
		kit.Must(t, err)
		defer squatter.Close()
	}
	start(t, env)
	for i, got := range addresses() {
		if got == first[i] {
			t.Errorf("%s is used again, though it is taken", got)
		}
	}
	// The first run's certificates are gone too.
	config, err := clientcmd.RESTConfigFromKubeConfig(env.KubeConfig)
	kit.Must(t, err)
	kit.NewClient(t, config).Cascade("default")

	kit.Must(t, env.Stop())
	free, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Must(t, errors.Join(err, free.Close()))
	_, server.Port, _ = net.SplitHostPort(free.Addr().String())
	start(t, env)
	kit.WantText(t, env.Config.Host, free.Addr().String())
}

// unreliable returns a binary that does something else on its first launch.
func unreliable(t *testing.T, name, instead string) string {
	return kit.WriteFile(t, filepath.Join(t.TempDir(), name), fmt.Sprintf(`#!/bin/sh
case $1 in --help | --version) ;; *) mkdir "$0.launched" 2>/dev/null && %s ;; esac
exec '%s' "$@"`, instead, filepath.Join(kit.Assets(), name)))
}

func TestAProcessThatHangsIsTriedOnceMore(t *testing.T) {
	t.Parallel()
	etcd := kit.WriteFile(t, filepath.Join(t.TempDir(), "etcd"), `#!/bin/sh
[ "$1" = --help ] && exit
trap '' TERM
echo launched >>"$0.launches"; echo waiting for godot; sleep 600; :`)
	// With a DataDir it is asked to stop, and not killed at once.
	env := &kcmenv.Environment{ControlPlane: kcmenv.ControlPlane{Etcd: &kcmenv.Etcd{Path: etcd, DataDir: t.TempDir()}}, ControlPlaneStartTimeout: 3 * time.Second}
	_, err := env.Start()
	kit.WantError(t, err, "etcd is not ready after 3s", "waiting for godot")
	if launches, left := kit.ReadFile(t, etcd+".launches"), kit.Processes(t, etcd); launches != "launched\nlaunched\n" || len(left) > 0 {
		t.Errorf("got the launches %q and the processes %v, want two and none", launches, left)
	}
}

// keepAddingUsers calls AddUser until stop is called. The race detector is the judge of that.
func keepAddingUsers(t *testing.T, env *kcmenv.Environment) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for kube.Sleep(ctx, 20*time.Millisecond) {
			_, _ = env.AddUser(kcmenv.User{Name: "eager"}, nil) // It fails before the first Start.
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
