//go:build unix

package main

import (
	"context"
	"encoding/base64"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/go-logr/logr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// asLauncher, as the first argument, makes the test binary act as a suite on plain envtest.
// The next is its name, and any further ones are flags for its API server, as NAME=VALUE.
const asLauncher = "as-launcher"

// launch starts envtest and prints the way in. It stops on SIGUSR1.
func launch(name string, flags []string) error {
	told, stop := signal.NotifyContext(context.Background(), syscall.SIGUSR1)
	defer stop()
	// Without a logger, controller-runtime prints a stack trace once a start has taken 30 s.
	logf.SetLogger(logr.Discard())
	if name == attacher {
		return attachAndStay(told, flags[0])
	}
	env := &envtest.Environment{}
	for _, flag := range flags {
		name, value, _ := strings.Cut(flag, "=")
		env.ControlPlane.GetAPIServer().Configure().Set(name, value)
	}
	if _, err := env.Start(); err != nil {
		return err
	}
	fmt.Println("started", name, os.Getpid(), base64.StdEncoding.EncodeToString(env.KubeConfig))
	<-told.Done()
	return env.Stop()
}

// attacher, as a launcher's name, makes it a suite that attaches, leaves traces, and waits to be killed.
// The next argument is the path of its grants.
const attacher = "attacher"

func attachAndStay(told context.Context, grants string) error {
	env := withWebhooks("of-a-guest")
	if _, err := env.Start(); err != nil {
		return err
	}
	if err := leaveTraces(told, env, grants); err != nil {
		return err
	}
	fmt.Println("attached")
	<-told.Done()
	return env.Stop()
}

// A launched is a running launcher.
type launched struct {
	kit.Client
	t          *testing.T
	pid        int
	config     *rest.Config
	kubeconfig string
}

func (c *call) awaitLauncher(name string) launched {
	c.t.Helper()
	words := strings.Fields(c.stdout.AwaitLine(c.t, "started "+name+" "))
	pid, err := strconv.Atoi(words[2])
	kit.Must(c.t, err)
	kubeconfig, err := base64.StdEncoding.DecodeString(words[3])
	kit.Must(c.t, err)
	config, err := clientcmd.RESTConfigFromKubeConfig(kubeconfig)
	kit.Must(c.t, err)
	return launched{Client: kit.NewClient(c.t, config), t: c.t, pid: pid, config: config, kubeconfig: kit.WriteFile(c.t, c.t.TempDir()+"/kubeconfig", string(kubeconfig))}
}

func (l launched) signal(signal syscall.Signal) {
	l.t.Helper()
	kit.Must(l.t, syscall.Kill(l.pid, signal))
}

// injectScript runs a shell script under inject. There, "$launch NAME" runs a launcher.
func injectScript(t *testing.T, env []string, script string, flags ...string) *call {
	args := append(append([]string{"inject"}, flags...), "--", "sh", "-c", script)
	return kcmenvCall(t, append(env, "launch="+self(t)+" "+asLauncher), args...)
}
