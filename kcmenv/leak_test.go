//go:build unix

package kcmenv_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/clientcmd"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// A testProcess is a user's test, which has started an environment and takes orders.
type testProcess struct {
	*exec.Cmd
	tmp, kubeconfig string
	orders          io.Writer
	output          kit.Buffer
}

// prepareChild, if a platform sets it, runs first in a testProcess.
var prepareChild = func(string) error { return nil }

func asTestProcess() {
	fail := func(err error) {
		if err != nil {
			fmt.Println("ready: no:", err)
			os.Exit(1)
		}
	}
	fail(prepareChild(os.Getenv(childVariable)))
	goroutines := runtime.NumGoroutine()
	env := &kcmenv.Environment{CRDs: testCRDs(), FastNamespaceDeletion: true, FinishPodDeletion: true}
	if mode := os.Getenv(childVariable); mode == "paused" || mode == "stopped" {
		env.Nodes = 1
	}
	_, err := env.Start()
	fail(err)
	fail(os.WriteFile(os.Getenv("KUBECONFIG"), env.KubeConfig, 0o600))
	if os.Getenv(childVariable) == "paused" {
		fail(errors.Join(env.ControlPlane.Stop(), env.ControlPlane.Start()))
	}
	stop := env.Stop
	if os.Getenv(childVariable) == "forgetful" {
		stop = nil
		runtime.GC()
		runtime.GC()
	}
	fmt.Println("ready: yes")
	for orders := bufio.NewScanner(os.Stdin); orders.Scan(); {
		switch orders.Text() {
		case "panic":
			panic("a test's bug")
		case "exit":
			return
		case "stop":
			fail(stop())
			fmt.Println("stopped:", awaitGoroutines(goroutines))
		}
	}
}

// awaitGoroutines allows for the readers of connections that have just been closed.
func awaitGoroutines(want int) error {
	return wait.PollUntilContextTimeout(context.Background(), 10*time.Millisecond, 5*time.Second, true, func(context.Context) (bool, error) {
		return runtime.NumGoroutine() <= want, nil
	})
}

func newTestProcess(t *testing.T, mode string) *testProcess {
	p := &testProcess{Cmd: exec.Command(os.Args[0]), tmp: awkwardDir(t), kubeconfig: filepath.Join(t.TempDir(), "kubeconfig")}
	p.Env = append(p.Environ(), childVariable+"="+mode, "TMPDIR="+p.tmp, "KUBECONFIG="+p.kubeconfig)
	p.Stdout, p.Stderr, p.SysProcAttr = &p.output, &p.output, &syscall.SysProcAttr{Setpgid: true}
	return p
}

func (p *testProcess) begin(t *testing.T) *testProcess {
	var err error
	p.orders, err = p.StdinPipe()
	kit.Must(t, errors.Join(err, p.Start()))
	t.Cleanup(func() {
		_ = p.Process.Kill()
		_ = p.Wait()
		kit.Eventually(t, func() error { return kit.Leftovers(t, p.tmp) })
	})
	return p
}

func (p *testProcess) client(t *testing.T) kit.Client {
	if line := p.output.AwaitLine(t, "ready: "); line != "ready: yes" {
		t.Fatal(p.output.String())
	}
	config, err := clientcmd.BuildConfigFromFlags("", p.kubeconfig)
	kit.Must(t, err)
	return kit.NewClient(t, config)
}

func (p *testProcess) order(order string) error {
	_, err := fmt.Fprintln(p.orders, order)
	return err
}

// This is also the test of seven environments that start at once, in several processes.
func TestNothingIsLeftHoweverTheProcessEnds(t *testing.T) {
	// A shell's background job ignores SIGINT, and its children would inherit that.
	interrupts := make(chan os.Signal, 1)
	if signal.Ignored(syscall.SIGINT) {
		signal.Notify(interrupts, syscall.SIGINT)
		defer signal.Stop(interrupts)
	}
	signalGroup := func(signal syscall.Signal) func(*testProcess) error {
		return func(p *testProcess) error { return syscall.Kill(-p.Process.Pid, signal) }
	}
	kill := func(p *testProcess) error { return p.Process.Kill() }
	endings := map[string]func(*testProcess) error{
		"group kill": signalGroup(syscall.SIGKILL),
		"Ctrl-C":     signalGroup(syscall.SIGINT),
		// -timeout is a panic too.
		"panic":     func(p *testProcess) error { return p.order("panic") },
		"forgetful": func(p *testProcess) error { return p.order("exit") },
	}
	processes := map[string]*testProcess{}
	for _, name := range append(slices.Collect(maps.Keys(endings)), "paused", "stopped", "starting") {
		processes[name] = newTestProcess(t, name).begin(t)
	}
	end := func(t *testing.T, p *testProcess, ending func(*testProcess) error) {
		if kit.Leftovers(t, p.tmp) == nil {
			t.Fatal("there is nothing to leave behind")
		}
		kit.Must(t, ending(p))
		kit.Eventually(t, func() error { return kit.Leftovers(t, p.tmp) })
	}

	t.Run("during Start", func(t *testing.T) {
		p := processes["starting"]
		kit.Eventually(t, func() error {
			return kit.Unless(len(kit.Processes(t, p.tmp, "--etcd-servers")) > 0, "no API server yet")
		})
		end(t, p, kill)
	})
	for name, ending := range endings {
		t.Run(name, func(t *testing.T) {
			processes[name].client(t).Cascade("default")
			end(t, processes[name], ending)
		})
	}
	t.Run("a paused process keeps its restarted cluster until it is killed", func(t *testing.T) {
		p := processes["paused"]
		c := p.client(t)
		c.Cascade("default")
		kit.Must(t, p.Process.Signal(syscall.SIGSTOP))
		c.Cascade("default")
		end(t, p, kill)
	})
	t.Run("no goroutine outlives Stop", func(t *testing.T) {
		p := processes["stopped"]
		c := p.client(t)
		c.Add(kit.Held(kit.ConfigMap(c.Add(kit.Namespace("sweeping")).GetName(), "held")))
		c.Remove(kit.Namespace("sweeping"))
		c.Add(kit.CRD("Restarting"))
		end(t, p, func(p *testProcess) error { return p.order("stop") })
		if line := p.output.AwaitLine(t, "stopped: "); !strings.HasSuffix(line, "<nil>") {
			kit.Must(t, p.Process.Signal(syscall.SIGQUIT))
			_ = p.Wait()
			t.Errorf("goroutines remain:\n%s", &p.output)
		}
	})
}

func init() { childMain = asTestProcess }
