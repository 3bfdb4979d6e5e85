//go:build unix

package main

import (
	"errors"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/go-logr/logr"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// asCommand makes the test binary act as the kcmenv command, so that the tests
// see real exit statuses, signals and processes.
const asCommand = "AS_KCMENV_COMMAND"

// beforeMain, if a platform sets it, prepares that process.
var beforeMain = func() {}

func TestMain(m *testing.M) {
	if len(os.Args) > 2 && os.Args[1] == asLauncher {
		if err := launch(os.Args[2], os.Args[3:]); err != nil {
			log.Fatal(err)
		}
		return
	} else if os.Getenv(asCommand) != "" {
		beforeMain()
		main()
	}
	logf.SetLogger(logr.Discard())
	kit.Main(m, nil)
}

// A call is one run of a command.
type call struct {
	*exec.Cmd
	t              *testing.T
	stdout, stderr kit.Buffer
}

func newCall(t *testing.T, program string, env []string, args ...string) *call {
	c := &call{Cmd: exec.Command(program, args...), t: t}
	// The race detector would hold up each exit for a second.
	c.Env, c.Stdout, c.Stderr = append(append(c.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0"), env...), &c.stdout, &c.stderr
	return c
}

func self(t *testing.T) string {
	path, err := os.Executable()
	kit.Must(t, err)
	return path
}

func kcmenvCall(t *testing.T, env []string, args ...string) *call {
	return newCall(t, self(t), env, args...)
}

func (c *call) begin() *call {
	c.t.Helper()
	kit.Must(c.t, c.Start())
	c.t.Cleanup(func() {
		// One that was never waited for has told nobody why it was slow or silent.
		if c.ProcessState == nil && c.t.Failed() {
			c.t.Logf("%q said:\n%s", c.Args[1:], &c.stderr)
		}
		_ = c.Process.Kill()
	})
	return c
}

func (c *call) status() int {
	c.t.Helper()
	if c.Process == nil {
		c.begin()
	}
	if err := c.Wait(); !errors.As(err, new(*exec.ExitError)) {
		kit.Must(c.t, err)
	}
	return c.ProcessState.ExitCode()
}

func (c *call) succeeds() string {
	c.t.Helper()
	if status := c.status(); status != 0 {
		c.t.Fatalf("%q exited with %d:\n%s", c.Args[1:], status, &c.stderr)
	}
	return c.stdout.String()
}

func (c *call) fails(parts ...string) {
	c.t.Helper()
	if status := c.status(); status == 0 || c.stdout.String() != "" {
		c.t.Errorf("%q exited with %d and printed %q, want a failure and nothing", c.Args[1:], status, &c.stdout)
	}
	kit.WantText(c.t, c.stderr.String(), parts...)
}

// mirrored returns the variables for a mirror of stand-ins and an empty store.
func mirrored(t *testing.T, versions ...string) (mirror *kit.Mirror, store string, env []string) {
	mirror, store = kit.NewMirror(t), filepath.Join(t.TempDir(), "store")
	for _, version := range versions {
		mirror.Publish(t, version, kit.Scripts(version))
	}
	return mirror, store, append(mirror.Env(), "KCM_BIN_DIR="+store)
}

func folderOf(store, version string) string {
	return filepath.Join(store, "k8s", version+"-"+runtime.GOOS+"-"+runtime.GOARCH)
}

func wantFourBinaries(t *testing.T, dir string) {
	t.Helper()
	if got := strings.Join(kit.Entries(t, dir), " "); got != "etcd kube-apiserver kube-controller-manager kubectl" {
		t.Errorf("%s holds %q, want all four binaries", dir, got)
	}
}

func TestHelpVersionAndCompletion(t *testing.T) {
	t.Parallel()
	for _, verb := range []string{"use", "list", "cleanup", "sideload", "run", "up", "inject", "why", "reset", "controllers"} {
		kit.WantText(t, kcmenvCall(t, nil, verb, "--help").succeeds(), "Examples:", "kcmenv "+verb)
	}
	kit.WantText(t, kcmenvCall(t, nil, "version").succeeds(), "kcmenv version: ")
	kit.WantText(t, kcmenvCall(t, nil, "completion", "bash").succeeds(), "bash completion")
	kit.WantText(t, kcmenvCall(t, nil, "__complete", "use", "-p", "").succeeds(), "overview\npath\nenv\n")
}

func TestBadArguments(t *testing.T) {
	t.Parallel()
	_, _, env := mirrored(t, "1.34.1")
	notOurs := kit.WriteFile(t, filepath.Join(t.TempDir(), "config"), "precious")
	for args, want := range map[string]string{
		"":                                  "give a command",
		"fetch":                             `unknown command "fetch"`,
		"use 1.34 1.35":                     "at most 1",
		"use 1":                             "is not a version",
		"use 1.99999999999999999999":        "is not a version",
		"use 1.20":                          "offers no version that matches 1.20",
		"use -p json":                       "overview|path|env",
		"use --bin-dri x":                   "kcmenv use --help",
		"use -i":                            "forbids fetching",
		"use -i --force":                    "cannot be combined",
		"use --os *":                        "is not one platform",
		"use --os ../x":                     "is not one platform",
		"sideload 1.34":                     "exact version",
		"sideload 1.34.1":                   "not a usable .tar.gz",
		"controllers --controllers +acount": `--controllers: unknown controller "acount"`,
		"run":                               "give a command to run",
		"run -- no-such-command":            "no-such-command",
		"inject":                            "give a command to run",
		"inject no-such-command":            "no-such-command",
		"inject --nodes -1 true":            "--nodes: cannot simulate",
		"inject --controllers gcc true":     "--controllers: unknown",
		"use --inject --os plan9":           "leave out --os",
		"use --inject --use-env":            "works only on the store",
		"why pod":                           "is not KIND/NAME",
		"why shop/pod/db":                   "is not KIND/NAME",
		"why":                               "set KUBECONFIG",
		"reset":                             "set KUBECONFIG",
		"up --controllers gcc":              "--controllers: unknown",
		"up --cluster a --cluster a":        "given twice",
		"up --cluster a/b":                  "is unusable",
		"up --apiserver-flag SomeGate=true": "--apiserver-flag: \"SomeGate=true\" is not a flag",
		"up --bind-address everywhere":      "not an IP address",
		"up --k8s-version new":              "--k8s-version",
		"up --crds no-such-path":            "no-such-path",
		"up --crds .":                       "found no CustomResourceDefinition",
		"up --kubeconfig " + notOurs:        "kcmenv did not write it",
	} {
		kcmenvCall(t, env, strings.Fields(args)...).fails(want)
	}
	kit.WantText(t, kit.ReadFile(t, notOurs), "precious")
}

func TestControllers(t *testing.T) {
	t.Parallel()
	// With the real binary's list, and with the built-in one.
	for _, assets := range []string{kit.Assets(), t.TempDir()} {
		output := kcmenvCall(t, []string{"KUBEBUILDER_ASSETS=" + assets, "KCM_CONTROLLERS=+accounts,-gc"}, "controllers", "--controllers", "+job").succeeds()
		kit.WantText(t, output, "\n* job-controller ", "\n* serviceaccount-controller ", "\n  garbage-collector-controller ", "gc, garbagecollector", "\n  workloads ", "\n* accounts ")
		if got := strings.Count(output, "\n* "); got != 7+1 {
			t.Errorf("%d lines are marked, want seven controllers and a preset", got)
		}
	}
}
