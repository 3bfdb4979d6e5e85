package kcmenv_test

import (
	"fmt"
	"path/filepath"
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
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// compare is compareIn for times.
func compare(b *testing.B, ours, baseline func() time.Duration) {
	compareIn(b, "s", func() float64 { return ours().Seconds() }, func() float64 { return baseline().Seconds() })
}

// compareIn runs the two sides in turn, swapping their order each round, and
// reports their means and the ratio.
func compareIn(b *testing.B, unit string, ours, baseline func() float64) {
	sides, totals, rounds := []func() float64{ours, baseline}, make([]float64, 2), 0
	for ; b.Loop(); rounds++ {
		for _, side := range []int{rounds % 2, 1 - rounds%2} {
			totals[side] += sides[side]()
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(totals[0]/float64(rounds), unit+"/kcmenv")
	b.ReportMetric(totals[1]/float64(rounds), unit+"/baseline")
	b.ReportMetric(totals[0]/totals[1], "ratio")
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

// BenchmarkCycle is the smallest real suite. Plain envtest does the same, but has no cascade to wait for.
func BenchmarkCycle(b *testing.B) {
	suite := func(env startStopper, collects bool) time.Duration {
		return timed(func() {
			c := kit.NewClient(b, mustStart(b, env))
			owner := c.Add(kit.Custom("Kind0", "default", "owner"))
			if collects {
				child := c.Add(kit.ConfigMap("default", "child"), owner)
				c.Remove(owner)
				c.AwaitGone(child)
			}
			kit.Must(b, env.Stop())
		})
	}
	compare(b,
		func() time.Duration { return suite(&kcmenv.Environment{CRDs: manyCRDs(1)}, true) },
		func() time.Duration { return suite(&envtest.Environment{CRDs: manyCRDs(1)}, false) })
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

// runDir returns the temporary folder that all of an environment's processes mention.
func runDir(env *kcmenv.Environment) string {
	return filepath.Dir(env.ControlPlane.APIServer.CertDir) + string(filepath.Separator)
}
