package kcmenv_test

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// compare runs the two sides in turn, swapping their order each round, and
// reports their means and the ratio.
func compare(b *testing.B, ours, baseline func() time.Duration) {
	sides, totals, rounds := []func() time.Duration{ours, baseline}, make([]time.Duration, 2), 0
	for ; b.Loop(); rounds++ {
		for _, side := range []int{rounds % 2, 1 - rounds%2} {
			totals[side] += sides[side]()
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(totals[0].Seconds()/float64(rounds), "s/kcmenv")
	b.ReportMetric(totals[1].Seconds()/float64(rounds), "s/baseline")
	b.ReportMetric(totals[0].Seconds()/totals[1].Seconds(), "ratio")
}

func timed(do func()) time.Duration {
	began := time.Now()
	do()
	return time.Since(began)
}

type startStopper interface {
	Start() (*rest.Config, error)
	Stop() error
}

func mustStart(b *testing.B, env startStopper) *rest.Config {
	config, err := env.Start()
	kit.Must(b, err)
	return config
}

func manyCRDs(n int) (crds []*apiextensionsv1.CustomResourceDefinition) {
	for i := range n {
		crds = append(crds, kit.CRD(fmt.Sprintf("Kind%d", i)))
	}
	return crds
}

func BenchmarkCycle(b *testing.B) {
	compare(b, func() time.Duration {
		return timed(func() {
			env := &kcmenv.Environment{CRDs: manyCRDs(1)}
			c := kit.NewClient(b, mustStart(b, env))
			owner := c.Add(kit.Custom("Kind0", "default", "owner"))
			child := c.Add(kit.ConfigMap("default", "child"), owner)
			c.Remove(owner)
			c.AwaitGone(child)
			kit.Must(b, env.Stop())
		})
	}, func() time.Duration {
		return timed(func() {
			env := &envtest.Environment{CRDs: manyCRDs(1)}
			mustStart(b, env)
			kit.Must(b, env.Stop())
		})
	})
}

func startOnly(b *testing.B, env startStopper) time.Duration {
	defer func() { kit.Must(b, env.Stop()) }()
	return timed(func() { mustStart(b, env) })
}

func BenchmarkStart(b *testing.B) {
	for _, n := range []int{0, 10, 100} {
		b.Run(fmt.Sprintf("crds=%d", n), func(b *testing.B) {
			compare(b,
				func() time.Duration { return startOnly(b, &kcmenv.Environment{CRDs: manyCRDs(n)}) },
				func() time.Duration { return startOnly(b, &envtest.Environment{CRDs: manyCRDs(n)}) })
		})
	}
}

func twentyAtATime(b *testing.B, n int, do func(name string) error) {
	var group errgroup.Group
	group.SetLimit(20)
	for i := range n {
		group.Go(func() error { return do("child-" + strconv.Itoa(i)) })
	}
	kit.Must(b, group.Wait())
}

// removeChildren times the removal of n ConfigMaps, by the collector or directly,
// until a watch has seen the last go.
func removeChildren(b *testing.B, config *rest.Config, n int, directly bool) time.Duration {
	c := kit.NewClient(b, config)
	owner := c.Add(&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "default", GenerateName: "owner-"}})
	owners := []metav1.OwnerReference{c.Reference(owner)}
	twentyAtATime(b, n, func(name string) error {
		return c.Create(b.Context(), &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, OwnerReferences: owners}})
	})
	c.Cascade("default")
	configMaps := metadata.NewForConfigOrDie(config).Resource(corev1.SchemeGroupVersion.WithResource("configmaps")).Namespace("default")
	list, err := configMaps.List(b.Context(), metav1.ListOptions{Limit: 1})
	kit.Must(b, err)
	events, err := configMaps.Watch(b.Context(), metav1.ListOptions{ResourceVersion: list.ResourceVersion})
	kit.Must(b, err)
	defer events.Stop()
	left := make(chan int)
	go func() {
		remaining := n
		for event := range events.ResultChan() {
			if event.Type == watch.Deleted {
				if remaining--; remaining == 0 {
					break
				}
			}
		}
		left <- remaining
	}()
	return timed(func() {
		if directly {
			twentyAtATime(b, n, func(name string) error { return c.Delete(b.Context(), kit.ConfigMap("default", name)) })
		} else {
			c.Remove(owner)
		}
		if remaining := <-left; remaining > 0 {
			b.Fatalf("the watch ended with %d children left", remaining)
		}
	})
}

func BenchmarkCascade1000(b *testing.B) {
	config := kcmtest.Start(b, &kcmenv.Environment{})
	compare(b,
		func() time.Duration { return removeChildren(b, config, 1000, false) },
		func() time.Duration { return removeChildren(b, config, 1000, true) })
}

func BenchmarkCascade10000(b *testing.B) {
	config := kcmtest.Start(b, &kcmenv.Environment{})
	compare(b,
		func() time.Duration { return removeChildren(b, config, 10000, false) },
		func() time.Duration { return 10 * removeChildren(b, config, 1000, false) })
}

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

func fillNamespace(c kit.Client) client.Object {
	namespace := c.Add(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "full-"}})
	for i := range 10 {
		c.Add(kit.ConfigMap(namespace.GetName(), "object-"+strconv.Itoa(i)))
	}
	c.Add(kit.Claim(namespace.GetName(), "data"))
	return namespace
}

func BenchmarkNamespace(b *testing.B) {
	side := func(env *kcmenv.Environment) func() time.Duration {
		c := start(b, env)
		return func() time.Duration {
			namespace := fillNamespace(c)
			return timed(func() {
				c.Remove(namespace)
				c.AwaitGone(namespace)
			})
		}
	}
	compare(b, side(&kcmenv.Environment{FastNamespaceDeletion: true}), side(&kcmenv.Environment{}))
}

func BenchmarkReset(b *testing.B) {
	env, plain := &kcmenv.Environment{CRDs: testCRDs()}, &envtest.Environment{}
	c := start(b, env)
	mustStart(b, plain)
	compare(b, func() time.Duration {
		namespace := fillNamespace(c)
		c.Add(kit.Held(kit.Custom("Widget", namespace.GetName(), "held")))
		c.Add(kit.Custom("Gadget", "", "global"))
		return timed(func() { kit.Must(b, env.Reset(b.Context())) })
	}, func() time.Duration {
		return timed(func() {
			kit.Must(b, plain.Stop())
			plain = &envtest.Environment{CRDs: testCRDs()}
			mustStart(b, plain)
		})
	})
	kit.Must(b, plain.Stop())
}

// oneTest lets a benchmark run a test's cleanups itself.
type oneTest struct {
	*testing.B
	cleanups []func()
}

func (t *oneTest) Cleanup(cleanup func()) { t.cleanups = append(t.cleanups, cleanup) }

func BenchmarkHundredTests(b *testing.B) {
	env := &kcmenv.Environment{}
	c := start(b, env)
	tests := func(n int) time.Duration {
		return timed(func() {
			for range n {
				t := &oneTest{B: b}
				c.Add(kit.ConfigMap(kcmtest.Namespace(t, env), "object"))
				t.cleanups[0]()
			}
		})
	}
	compare(b, func() time.Duration { return tests(100) }, func() time.Duration { return 10 * tests(10) })
}

func BenchmarkFleet(b *testing.B) {
	compare(b, func() time.Duration {
		return timed(func() {
			fleet := kcmenv.Fleet{"hub": {}, "east": {}, "west": {}}
			kit.Must(b, fleet.Start(b.Context()))
			kit.Must(b, fleet.Stop())
		})
	}, func() time.Duration {
		return timed(func() {
			for range 3 {
				env := &envtest.Environment{}
				mustStart(b, env)
				kit.Must(b, env.Stop())
			}
		})
	})
}

// BenchmarkMemory adds up the proportional set size of the two idle
// controller-manager processes, which only Linux reports.
func BenchmarkMemory(b *testing.B) {
	env := &kcmenv.Environment{CRDs: testCRDs()}
	start(b, env).Cascade("default")
	most := 0.0
	for b.Loop() {
		time.Sleep(2 * time.Second)
		sum := 0.0
		for pid := range kit.Processes(b, runDir(env), kit.Manager) {
			sum += megabytes(b, pid)
		}
		most = max(most, sum)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(most, "MB")
}

// megabytes returns a process's proportional set size.
func megabytes(b *testing.B, pid int) float64 {
	rollup := kit.ReadFile(b, fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	kilobytes, err := strconv.Atoi(regexp.MustCompile(`Pss: +(\d+)`).FindStringSubmatch(rollup)[1])
	kit.Must(b, err)
	return float64(kilobytes) * 1024 / 1e6
}

// runDir returns the temporary folder that all of an environment's processes mention.
func runDir(env *kcmenv.Environment) string {
	return filepath.Dir(env.ControlPlane.APIServer.CertDir) + string(filepath.Separator)
}
