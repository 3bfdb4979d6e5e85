package kcmenv_test

import (
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func BenchmarkNodesStart(b *testing.B) {
	compare(b,
		func() time.Duration { return startOnly(b, &kcmenv.Environment{Nodes: 3}) },
		func() time.Duration { return startOnly(b, &kcmenv.Environment{}) })
}

// BenchmarkNodesStatefulSet takes a new cluster each time, so it pays for whatever is slow the first time.
func BenchmarkNodesStatefulSet(b *testing.B) {
	compare(b, func() time.Duration {
		env := &kcmenv.Environment{Nodes: 3}
		c := kit.NewClient(b, mustStart(b, env))
		defer func() { kit.Must(b, env.Stop()) }()
		return timed(func() { kit.Must(b, env.WaitForReady(b.Context(), c.Add(kit.StatefulSet("default", "db", 3)))) })
	}, func() time.Duration { return startOnly(b, &envtest.Environment{}) })
}

func runPods(b *testing.B, env *kcmenv.Environment, count int32) {
	web := kit.NewClient(b, env.Config).Add(kit.Deployment("default", "web", count))
	kit.Must(b, env.WaitForReady(kit.Within(b, 5*time.Minute), web))
}

func BenchmarkNodesThousandPods(b *testing.B) {
	ready := func(count int32) time.Duration {
		env := &kcmenv.Environment{Nodes: 3}
		mustStart(b, env)
		defer func() { kit.Must(b, env.Stop()) }()
		return timed(func() { runPods(b, env, count) })
	}
	compare(b, func() time.Duration { return ready(1000) }, func() time.Duration { return 10 * ready(100) })
}
