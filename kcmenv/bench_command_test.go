//go:build unix

package kcmenv_test

import (
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func buildCommand(b *testing.B) string {
	command := filepath.Join(b.TempDir(), "kcmenv")
	kit.Go(b, "build", "-o", command, "./cmd/kcmenv")
	return command
}

// BenchmarkInject times a whole test binary, so it includes every process start on both sides.
func BenchmarkInject(b *testing.B) {
	command, dir, suite := buildCommand(b), filepath.Join(kit.Root(), "testdata", "unchanged"), filepath.Join(b.TempDir(), "suite")
	kit.Go(b, "-C", dir, "test", "-c", "-o", suite)
	run := func(args ...string) func() time.Duration {
		return func() time.Duration {
			cmd := exec.Command(args[0], append(args[1:], "-test.run=TestObjects")...)
			cmd.Dir = dir
			return timed(func() {
				if output, err := cmd.CombinedOutput(); err != nil || string(output) != "PASS\n" {
					b.Fatalf("%v: %s", err, output)
				}
			})
		}
	}
	compare(b, run(command, "inject", "--", suite), run(suite))
}

func BenchmarkAttach(b *testing.B) {
	var printed kit.Buffer
	kubeconfig := filepath.Join(b.TempDir(), "kubeconfig")
	up := exec.Command(buildCommand(b), "up", "--kubeconfig", kubeconfig)
	up.Stdout = &printed
	kit.Must(b, up.Start())
	defer func() { _, _ = up.Process.Signal(syscall.SIGTERM), up.Wait() }()
	printed.AwaitLine(b, "export")
	b.Setenv("KUBECONFIG", kubeconfig)
	suite := func(existing bool) func() time.Duration {
		return func() time.Duration {
			return timed(func() {
				t, env := &oneTest{B: b}, &kcmenv.Environment{UseExistingCluster: ptr.To(existing)}
				c := kit.NewClient(b, kcmtest.Start(t, env))
				ns := kcmtest.Namespace(t, env)
				c.Add(kit.ConfigMap(ns, "left-for-the-cleanup"))
				c.Cascade(ns)
				for _, cleanUp := range slices.Backward(t.cleanups) {
					cleanUp()
				}
			})
		}
	}
	compare(b, suite(true), suite(false))
}
