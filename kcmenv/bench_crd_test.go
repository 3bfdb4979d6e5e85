package kcmenv_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// BenchmarkLateCRD times from a CRD's creation until the child of its first object is gone.
func BenchmarkLateCRD(b *testing.B) {
	late := func(config *rest.Config) time.Duration {
		c := kit.NewClient(b, config)
		c.Cascade("default")
		return timed(func() {
			c.Add(kit.CRD("Late"))
			owner := c.Add(kit.Custom("Late", "default", "owner"))
			child := c.Add(kit.ConfigMap("default", "child"), owner)
			c.Remove(owner)
			c.AwaitGone(child)
		})
	}
	compare(b, func() time.Duration {
		env := &kcmenv.Environment{}
		defer func() { kit.Must(b, env.Stop()) }()
		return late(mustStart(b, env))
	}, func() time.Duration {
		env := &kcmenv.Environment{ControllerManager: controllers("none")}
		config := mustStart(b, env)
		kubeconfig := kit.WriteFile(b, filepath.Join(b.TempDir(), "kubeconfig"), string(env.KubeConfig))
		manager := exec.Command(filepath.Join(kit.Assets(), kit.Manager),
			"--kubeconfig", kubeconfig, "--secure-port=0", "--leader-elect=false", "--controllers=garbage-collector-controller")
		kit.Must(b, manager.Start())
		defer func() {
			kit.Must(b, manager.Process.Kill())
			_ = manager.Wait()
			kit.Must(b, env.Stop())
		}()
		return late(config)
	})
}

// BenchmarkFirstCreate times the first object of a CRD that a client installs after Start.
func BenchmarkFirstCreate(b *testing.B) {
	installs := 0
	side := func(env startStopper) func() time.Duration {
		config := mustStart(b, env)
		b.Cleanup(func() { kit.Must(b, env.Stop()) })
		c := kit.NewClient(b, config)
		return func() time.Duration {
			installs++
			kind := fmt.Sprint("Late", installs)
			c.Add(kit.CRD(kind))
			// This includes the wait for the CRD, and the create follows that at once.
			return timed(func() { c.Add(kit.Custom(kind, "default", "first")) })
		}
	}
	compare(b, side(&kcmenv.Environment{}), side(&envtest.Environment{}))
}

// BenchmarkChurn times a cascade while another test adds and removes a CRD every 100 ms.
func BenchmarkChurn(b *testing.B) {
	env := &kcmenv.Environment{}
	c := start(b, env)
	churn(b, env.Config)
	var times []time.Duration
	for b.Loop() {
		// The cascades should begin at every point of the collector's stopping and starting.
		time.Sleep(time.Duration(1+len(times)%7) * 300 * time.Millisecond)
		times = append(times, timed(func() { c.Cascade("default") }))
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(slices.Max(times).Seconds(), "s/slowest")
}
