//go:build unix

package kcmenv_test

import (
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// serverPID returns the id of the real etcd or API server, and not of its wrapper.
func serverPID(t *testing.T, env *kcmenv.Environment, path string) int {
	return onePID(t, runDir(env), path+" --")
}

func TestWaitsOutlastAnOutageAndDeathsAreReported(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	c := start(t, env)
	server, gone, kept := env.ControlPlane.APIServer, c.Add(kit.ConfigMap("default", "gone")), c.Add(kit.ConfigMap("default", "kept"))
	c.Remove(gone)

	pid := serverPID(t, env, server.Path)
	kit.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	// The pause is longer than the time that an explanation may take.
	resume := time.AfterFunc(7*time.Second, func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
	defer resume.Stop()
	kit.Must(t, env.WaitForDeletion(kit.Within(t, 2*time.Minute), gone))

	kit.Must(t, server.Stop())
	err := env.WaitForDeletion(kit.Within(t, 100*time.Millisecond), gone)
	if kit.WantError(t, err, "has not answered", "connection refused"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want it to wrap the deadline", err)
	}
	waited := make(chan error, 1)
	go func() { waited <- env.WaitForDeletion(kit.Within(t, 2*time.Minute), kit.ConfigMap("default", "kept")) }()
	kit.Must(t, server.Start())
	c.Remove(kept)
	kit.Must(t, <-waited)

	// A server that has been restarted is watched just the same.
	kit.Must(t, syscall.Kill(serverPID(t, env, server.Path), syscall.SIGKILL))
	logged.AwaitLine(t, "kube-apiserver has died", "signal: killed")
	kit.Must(t, server.Start())
	c.Cascade("default")

	kit.Must(t, syscall.Kill(serverPID(t, env, env.ControlPlane.Etcd.Path), syscall.SIGKILL))
	logged.AwaitLine(t, "etcd has died", "signal: killed")
	kit.WantError(t, env.Stop(), "kube-apiserver exited (signal: killed)", "etcd exited (signal: killed)")
	kit.Must(t, env.Stop())
}
