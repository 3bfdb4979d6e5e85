package kcmtest_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/access"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A collector that gets no CPU time makes no request, and only its threads show that it has work to do.
func TestSettleDoesNotTakeSilenceForRest(t *testing.T) {
	env, c := useBasic(t)
	f := fixtureOn(t, env, c, t.Name())
	child := f.Add(f.child(), f.Add(f.it()))
	f.settle()
	running, err := access.Cluster(env)
	kit.Must(t, err)
	for pid, name := range running.Reports().Guard.Running() {
		if name == "kube-controller-manager-gc" {
			kit.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
			time.AfterFunc(1500*time.Millisecond, func() { _ = syscall.Kill(pid, syscall.SIGCONT) })
		}
	}
	f.Remove(f.it())
	f.settle()
	f.WantGone(child)
}
