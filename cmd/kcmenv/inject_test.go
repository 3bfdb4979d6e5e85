//go:build unix

package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/version"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestInject(t *testing.T) {
	t.Parallel()
	tmp, dir := t.TempDir(), t.TempDir()
	// As in a Makefile, the assets are named only inside. A launcher fails if its Stop times out.
	c := injectScript(t, []string{"TMPDIR=" + tmp, "KUBEBUILDER_ASSETS=", "real=" + kit.Assets()}, `export KUBEBUILDER_ASSETS="$real"; mkdir one two
		(cd one; KCM_NODES=0 $launch one; echo "one exited with $?") & (cd two; $launch two; echo "two exited with $?") & wait; exit 42`,
		"--nodes", "2", "--fast-namespace-deletion", "--logs", "logs")
	c.Dir = dir
	one, two := c.begin().awaitLauncher("one"), c.awaitLauncher("two")

	// The launcher's Start may return before the controllers work, but not before the nodes exist.
	two.WantPresent(&corev1.Node{ObjectMeta: kit.Meta("", "node-2")})
	one.WantGone(&corev1.Node{ObjectMeta: kit.Meta("", "node-1")})
	crd := kit.CRD("Widget")
	one.Add(crd)
	owner := one.Add(kit.Custom("Widget", "default", "owner"))
	if one.Exists(crd); kit.DelaysCreates(crd) {
		t.Error("the CRD counted as just established")
	}
	child := one.Add(kit.ConfigMap("default", "child"), owner)
	one.Remove(owner)
	one.AwaitGone(child)
	invented := kit.ConfigMap("default", "invented")
	invented.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "nobody", UID: "1234"}}
	one.AwaitGone(one.Add(invented))
	kit.WantError(t, one.Delete(t.Context(), child), "not found")
	one.Remove(one.Add(kit.BoundPod("default", "bound")))

	// A suite can attach to a stand-in's cluster too.
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: two.config}
	kcmtest.Start(t, env)
	web := two.Add(kit.Deployment("default", "web", 1))
	kit.Must(t, env.WaitForReady(t.Context(), web))
	kit.Must(t, env.SetPodState(t.Context(), web, kcmenv.PodCrashing))
	swept := two.Add(kit.Namespace("swept"))
	two.Remove(swept)
	two.AwaitGone(swept)

	watch, err := kubernetes.NewForConfigOrDie(two.config).CoreV1().Secrets("").Watch(t.Context(), metav1.ListOptions{})
	kit.Must(t, err)
	defer watch.Stop()
	one.signal(syscall.SIGUSR1)
	two.signal(syscall.SIGUSR1)
	if status := c.status(); status != 42 {
		t.Errorf("exited with %d", status)
	}
	kit.WantText(t, c.stdout.String(), "one exited with 0", "two exited with 0")
	for _, parts := range [][]string{
		{"[one] configmaps default/invented: the garbage collector deleted it", "never existed"}, {"Cure: create a real owner"},
		{"[one] Pod default/bound", "--finish-pod-deletion"},
		{"[one] configmaps default/child: a request to delete it got NotFound", "owner Widget owner"}, {"do not delete dependents by hand"},
		{"[two]", "CrashLoopBackOff", "kcmenv/pod-state=Ready"}, {"[two]", "FastNamespaceDeletion: namespaces swept"},
	} {
		c.stderr.AwaitLine(t, parts...)
	}
	wantNoGoNames(t, c.stderr.String())
	if logs, _ := filepath.Glob(filepath.Join(dir, "logs", "*", "actions.log")); len(logs) != 2 {
		t.Errorf("exported %q, want the logs of two clusters", logs)
	}
	kit.Must(t, kit.Leftovers(t, tmp))
}

func TestAnEarlyFastDeletionTakesThePodsFirst(t *testing.T) {
	t.Parallel()
	// The controllers never start, so every deletion is an early one.
	manager := kit.WriteFile(t, filepath.Join(t.TempDir(), kit.Manager),
		fmt.Sprintf("#!/bin/sh\ncase $* in *--controllers*) exec sleep 600 ;; esac\nexec '%s' \"$@\"", filepath.Join(kit.Assets(), kit.Manager)))
	c := injectScript(t, []string{"TMPDIR=" + t.TempDir(), "TEST_ASSET_KUBE_CONTROLLER_MANAGER=" + manager}, `$launch early`, "--fast-namespace-deletion").begin()
	early := c.awaitLauncher("early")
	shop, later := early.Add(kit.Namespace("shop")), early.Add(kit.Namespace("later"))
	pod, settings := early.Add(kit.Held(kit.Pod("shop", "web"))), early.Add(kit.ConfigMap("shop", "settings"))
	early.Remove(shop)
	early.AwaitTerminating(pod)
	early.Remove(later)
	early.AwaitGone(later)
	if podsFirst := version.MustParse(kit.RealVersion(t)).Minor() >= 33; podsFirst && !early.Exists(settings) {
		t.Error("the ConfigMap went before the pod")
	}
	early.Release(pod)
	early.AwaitGone(shop)
	early.signal(syscall.SIGUSR1)
	c.succeeds()
}

func wantNoGoNames(t *testing.T, text string) {
	t.Helper()
	for _, name := range []string{"env.", "SetPodState", "SetNodeReady", "set Nodes", "set FinishPodDeletion", "FastNamespaceDeletion removes", "does not apply", "ResumeGC", "Status()"} {
		if strings.Contains(text, name) {
			t.Errorf("the shell is told of %q in:\n%s", name, text)
		}
	}
}

// awaitOnly waits until a temporary folder has only the names that begin with the prefixes, and no server runs from it.
func awaitOnly(t *testing.T, tmp string, prefixes ...string) {
	t.Helper()
	kit.Eventually(t, func() error {
		running, names := kit.Processes(t, tmp, " --"), kit.Entries(t, tmp)
		for pid, line := range running {
			if strings.Contains(line, "kcmenv-clean-up") {
				delete(running, pid)
			}
		}
		matches := len(names) == len(prefixes)
		for i := 0; matches && i < len(names); i++ {
			matches = strings.HasPrefix(names[i], prefixes[i])
		}
		return kit.Unless(len(running) == 0 && matches, "left behind: processes %v, files %v", running, names)
	})
}

func TestNothingOutlivesALauncher(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	c := injectScript(t, []string{"TMPDIR=" + tmp}, `$launch killed; read go; $launch abandoned`)
	stdin, err := c.StdinPipe()
	kit.Must(t, err)
	killed := c.begin().awaitLauncher("killed")
	killed.Remove(killed.Add(kit.Held(kit.ConfigMap("default", "held"))))
	killed.Add(kit.Namespace("just-deleted"))
	killed.Remove(kit.Namespace("just-deleted"))
	killed.signal(syscall.SIGKILL)
	// What remains is the folder for envtest's webhooks, and inject's own.
	awaitOnly(t, tmp, "envtest-serving-certs-", "kcmenv-")

	// The shell dies of the signal that inject passes on, and leaves its launcher running.
	_, err = io.WriteString(stdin, "go\n")
	kit.Must(t, err)
	abandoned := c.awaitLauncher("abandoned")
	endAbandoned := sync.OnceFunc(func() { abandoned.signal(syscall.SIGKILL) })
	defer endAbandoned()
	kit.Must(t, c.Process.Signal(syscall.SIGTERM))
	c.stderr.AwaitLine(t, "ConfigMap default/held", kit.Finalizer)
	c.stderr.AwaitLine(t, "Namespace just-deleted: the namespace controller starts only after 5s", "--fast-namespace-deletion")
	if running := kit.Processes(t, tmp); len(running) > 0 {
		t.Errorf("inject has ended, and left %v", running)
	}
	endAbandoned()
	if status := c.status(); status != exitSignalBase+int(syscall.SIGTERM) {
		t.Errorf("exited with %d", status)
	}
}

func TestKeepingACluster(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	c := injectScript(t, []string{"TMPDIR=" + tmp, "KCM_KEEP_CLUSTER=true"}, `$launch keeper || true`).begin()
	kept := c.awaitLauncher("keeper")
	standIns := kit.Processes(t, tmp, "/stand-ins/")
	defer func() {
		for pid := range standIns {
			kit.Must(t, syscall.Kill(pid, syscall.SIGTERM))
		}
		awaitOnly(t, tmp, "envtest-serving-certs-", "k8s_test_framework_", "k8s_test_framework_")
	}()
	kept.signal(syscall.SIGKILL)
	c.succeeds()

	crd, made := kept.Add(kit.CRD("Widget")), kept.Add(kit.Held(kit.ConfigMap("default", "made")))
	kept.Cascade("default")
	kcmenvCall(t, []string{"KUBECONFIG=" + kept.kubeconfig}, "reset").succeeds()
	kept.WantGone(made)
	kept.WantPresent(crd, kit.Service("default", "kubernetes"))
	kept.Cascade("default")
}

func TestStandInsFetchWhenAskedForHelp(t *testing.T) {
	t.Parallel()
	mirror, store, env := mirrored(t, "1.33.0", "1.34.1")
	// A folder of setup-envtest's lacks the controller manager.
	theirs := t.TempDir()
	for _, name := range []string{"etcd", "kube-apiserver"} {
		kit.WriteFile(t, filepath.Join(theirs, name), kit.Script(name, "1.33.0")+`echo "was given $*"; exit "${status:-0}"`)
	}
	ask := func(script string, more ...string) *call { return injectScript(t, append(more, env...), script) }
	c := ask(`$TEST_ASSET_KUBE_APISERVER --version; status=7 $TEST_ASSET_ETCD --help; echo $?`, "KUBEBUILDER_ASSETS="+theirs)
	kit.WantText(t, c.succeeds(), "Kubernetes v1.33.0\nwas given --version\n", "was given --help\n7\n")
	if n := mirror.Requests(kit.Manager); n != 0 {
		t.Errorf("%d downloads before the API server was asked for help", n)
	}
	c = ask(`$TEST_ASSET_KUBE_APISERVER --help`, "KUBEBUILDER_ASSETS=", "TEST_ASSET_KUBE_APISERVER="+filepath.Join(theirs, "kube-apiserver"))
	kit.WantText(t, c.succeeds(), "was given --help")
	kit.WantText(t, c.stderr.String(), "downloading kube-controller-manager")
	kit.WantText(t, kit.ReadFile(t, filepath.Join(store, ".kcmenv", "spare", filepath.Base(folderOf(store, "1.33.0")), kit.Manager)), "1.33.0")

	c = ask(`$TEST_ASSET_ETCD --help; $TEST_ASSET_KUBE_APISERVER --help; $TEST_ASSET_KUBECTL version`, "KUBEBUILDER_ASSETS=")
	kit.WantText(t, c.succeeds(), "for 1.34.1", "Kubernetes v1.34.1", "Client Version: v1.34.1")
	kit.WantText(t, c.stderr.String(), "gets Kubernetes 1.34.1 from the store")
	c = injectScript(t, append(env, "KUBEBUILDER_ASSETS="+theirs), `$TEST_ASSET_KUBE_APISERVER --version`, "--k8s-version", "1.34")
	kit.WantText(t, c.succeeds(), "Kubernetes v1.34.1")
}

func TestInjectShowsErrors(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]string{
		`$launch x no-such-flag=1`:                     "unknown flag: --no-such-flag",
		`KCM_CONTROLLERS=+acount $launch x`:            `KCM_CONTROLLERS: unknown controller "acount"`,
		`KUBEBUILDER_ASSETS=/no/such/folder $launch x`: "no runnable etcd at /no/such/folder",
	} {
		// envtest leaves its folders behind when a start fails.
		c := injectScript(t, []string{"TMPDIR=" + t.TempDir()}, script)
		c.fails(want)
		if n := len(c.stderr.Lines(want)); n != 1 || strings.Contains(c.stderr.String(), "launched no API server") {
			t.Errorf("%s: the cause is given %d times in:\n%s", script, n, &c.stderr)
		}
	}
}

func TestInjectSaysWhenNothingWasLaunched(t *testing.T) {
	t.Parallel()
	c := injectScript(t, nil, `cat; echo to stderr >&2`)
	c.Stdin = strings.NewReader("piped")
	if output := c.succeeds(); output != "piped" {
		t.Errorf("printed %q", output)
	}
	kit.WantText(t, c.stderr.String(), "to stderr\n", "launched no API server", "-count=1", "DownloadBinaryAssets")
}

func TestLibraryUsesWhatIsBehindAStandIn(t *testing.T) {
	c := injectScript(t, nil, `echo "$TEST_ASSET_ETCD $TEST_ASSET_KUBE_APISERVER"; cat`)
	stdin, err := c.StdinPipe()
	kit.Must(t, err)
	standIns := strings.Fields(c.begin().stdout.AwaitLine(t, "stand-ins"))
	link := filepath.Join(t.TempDir(), "server")
	kit.Must(t, os.Symlink(standIns[1], link))
	kit.Setenv(t, "TEST_ASSET_ETCD="+standIns[0], "TEST_ASSET_KUBE_APISERVER="+standIns[1])

	env := &kcmenv.Environment{}
	env.ControlPlane.GetAPIServer().Path = link
	kcmtest.Start(t, env)
	if got := fmt.Sprint(env.ControlPlane.Etcd.Path, " ", env.ControlPlane.APIServer.Path); got != kit.Assets()+"/etcd "+kit.Assets()+"/kube-apiserver" {
		t.Errorf("runs %s, want the real binaries", got)
	}
	kit.Must(t, stdin.Close())
	c.succeeds()
	kit.WantText(t, c.stderr.String(), "launched no API server", "imports kcmenv")
}

func TestAnInjectInsideAnotherWhoseLauncherStopsEverythingAtOnce(t *testing.T) {
	t.Parallel()
	tmp := t.TempDir()
	c := injectScript(t, []string{"TMPDIR=" + tmp, "kcmenv=" + self(t)},
		`$kcmenv inject --controllers +pv-protection --finish-pod-deletion=false -- sh -c '$launch nested; exit 1'`,
		"--controllers", "+serviceaccount", "--fast-namespace-deletion", "--finish-pod-deletion").begin()
	nested := c.awaitLauncher("nested")
	kit.Eventually(t, func() error {
		return kit.Unless(len(kit.Processes(t, tmp, "serviceaccount-controller", "persistentvolume-protection-controller")) > 0, "a list of controllers was dropped")
	})
	swept := nested.Add(kit.Namespace("swept"))
	nested.Remove(swept)
	nested.AwaitGone(swept)
	nested.Remove(nested.Add(kit.BoundPod("default", "bound")))
	nested.Add(kit.StatefulSet("default", "pg", 1))

	for _, name := range []string{"etcd", "kube-apiserver"} {
		for pid := range kit.Processes(t, tmp, "/stand-ins/"+name) {
			kit.Must(t, syscall.Kill(pid, syscall.SIGTERM))
		}
		// The API server's stand-in is at its worst when etcd has gone first.
		kit.Eventually(t, func() error {
			return kit.Unless(len(kit.Processes(t, tmp, "/stand-ins/"+name)) == 0, "%s still runs", name)
		})
	}
	nested.signal(syscall.SIGKILL)
	c.status()
	report := c.stderr.String()
	kit.WantText(t, report, "Pod default/bound: bound to node", "FastNamespaceDeletion: namespaces swept", "StatefulSet default/pg: 0 of 1", "give kcmenv --nodes")
	if strings.Count(report, "what happened") != 1 || strings.Contains(report, "cannot be listed") || strings.Contains(report, "launched no API server") {
		t.Errorf("got:\n%s", report)
	}
}

func TestInjectNamesItsStandInsAsTheAssetsUnlessSomethingElseDoes(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	show := func(variable string, command ...string) string {
		c := kcmenvCall(t, nil, append([]string{"inject", "--"}, command...)...)
		c.Dir, c.Env = dir, append(slices.DeleteFunc(c.Env, func(v string) bool { return strings.HasPrefix(v, "KUBEBUILDER_ASSETS=") }), variable)
		return c.succeeds()
	}
	kit.WantText(t, show("NONE=", "printenv", "KUBEBUILDER_ASSETS"), "/stand-ins")
	kit.WantText(t, show("KUBEBUILDER_ASSETS=mine", "printenv", "KUBEBUILDER_ASSETS"), "mine")
	kit.WriteFile(t, filepath.Join(dir, "Makefile"), "KUBEBUILDER_ASSETS ?= the-makefiles\nshow:\n\t@echo $(KUBEBUILDER_ASSETS)\n")
	kit.WantText(t, show("NONE=", "sh", "-c", "make"), "the-makefiles")
	kit.WriteFile(t, filepath.Join(dir, "package.json"), "{}")
	kit.WantText(t, show("NONE=", "make"), "/stand-ins")
}
