//go:build unix

package kcmenv_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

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

// BenchmarkFirstCascade times a cascade that begins as soon as Start has returned, with stand-ins and by import.
// By import the controllers work by then, so the difference is how late they are under inject.
func BenchmarkFirstCascade(b *testing.B) {
	var printed kit.Buffer
	inject := exec.Command(buildCommand(b), "inject", "--", "sh", "-c", `echo "$TEST_ASSET_ETCD"; exec sleep 86400`)
	inject.Stdout = &printed
	kit.Must(b, inject.Start())
	defer func() { _, _ = inject.Process.Signal(syscall.SIGTERM), inject.Wait() }()
	etcd := strings.TrimSpace(printed.AwaitLine(b, "etcd"))
	b.Setenv("TEST_ASSET_ETCD", etcd)
	b.Setenv("TEST_ASSET_KUBE_APISERVER", filepath.Join(filepath.Dir(etcd), "kube-apiserver"))
	first := func(env startStopper) time.Duration {
		c := kit.NewClient(b, mustStart(b, env))
		defer func() { kit.Must(b, env.Stop()) }()
		return timed(func() { c.Cascade("default") })
	}
	for _, crds := range []int{0, 1, 10} {
		b.Run(fmt.Sprint(crds, "CRDs"), func(b *testing.B) {
			compare(b,
				func() time.Duration { return first(&envtest.Environment{CRDs: manyCRDs(crds)}) },
				func() time.Duration { return first(&kcmenv.Environment{CRDs: manyCRDs(crds)}) })
		})
	}
}
