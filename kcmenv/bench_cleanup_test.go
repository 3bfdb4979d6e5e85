package kcmenv_test

import (
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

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

// plainCycle times what a suite would otherwise pay for a clean cluster.
func plainCycle(b *testing.B, crds int) func() time.Duration {
	return func() time.Duration {
		env := &envtest.Environment{CRDs: manyCRDs(crds)}
		return timed(func() {
			mustStart(b, env)
			kit.Must(b, env.Stop())
		})
	}
}

func BenchmarkReset(b *testing.B) {
	env := &kcmenv.Environment{CRDs: append(testCRDs(), manyCRDs(98)...)}
	c := start(b, env)
	compare(b, func() time.Duration {
		namespace := fillNamespace(c)
		c.Add(kit.Held(kit.Custom("Widget", namespace.GetName(), "held")))
		c.Add(kit.Custom("Gadget", "", "global"))
		return timed(func() { kit.Must(b, env.Reset(b.Context())) })
	}, plainCycle(b, 100))
}

func BenchmarkTestNamespace(b *testing.B) {
	env := &kcmenv.Environment{CRDs: manyCRDs(100)}
	c := start(b, env)
	compare(b, func() time.Duration { return namespacedTests(b, env, c, 1) }, plainCycle(b, 100))
}

// oneTest lets a benchmark run a test's cleanups itself.
type oneTest struct {
	*testing.B
	cleanups []func()
}

func (t *oneTest) Cleanup(cleanup func()) { t.cleanups = append(t.cleanups, cleanup) }

// namespacedTests times tests that each make a namespace with one object, and remove it.
func namespacedTests(b *testing.B, env *kcmenv.Environment, c kit.Client, n int) time.Duration {
	return timed(func() {
		for range n {
			t := &oneTest{B: b}
			c.Add(kit.ConfigMap(kcmtest.Namespace(t, env), "object"))
			t.cleanups[0]()
		}
	})
}

func BenchmarkHundredTests(b *testing.B) {
	env := &kcmenv.Environment{}
	c := start(b, env)
	compare(b,
		func() time.Duration { return namespacedTests(b, env, c, 100) },
		func() time.Duration { return 10 * namespacedTests(b, env, c, 10) })
}
