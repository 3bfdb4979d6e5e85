package kcmenv_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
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

// BenchmarkNodesIdle reports the share of one core that an idle cluster uses, with
// no nodes and with 1,000 pods. The kubelet is in this process. It needs Linux.
func BenchmarkNodesIdle(b *testing.B) {
	b.Run("no nodes", func(b *testing.B) {
		env := &kcmenv.Environment{}
		start(b, env)
		reportIdleCPU(b, env, map[string][]int{})
	})
	b.Run("1000 pods", func(b *testing.B) {
		env := &kcmenv.Environment{Nodes: 3}
		start(b, env)
		scheduler := onePID(b, runDir(env), kit.Scheduler)
		empty := megabytes(b, scheduler)
		runPods(b, env, 1000)
		reportIdleCPU(b, env, map[string][]int{"scheduler": {scheduler}})
		b.ReportMetric(empty, "MB-scheduler-empty")
		b.ReportMetric(megabytes(b, scheduler), "MB-scheduler")
	})
}

// reportIdleCPU reports on some groups of processes, on this one, and on all of the cluster's together.
func reportIdleCPU(b *testing.B, env *kcmenv.Environment, groups map[string][]int) {
	const spell = 5 * time.Second
	time.Sleep(spell)
	groups["self"], groups["all"] = []int{os.Getpid()}, append(slices.Collect(maps.Keys(kit.Processes(b, runDir(env)))), os.Getpid())
	before, began := map[string]time.Duration{}, time.Now()
	for name, pids := range groups {
		before[name] = cpuTime(b, pids)
	}
	for b.Loop() {
		time.Sleep(spell)
	}
	for name, pids := range groups {
		b.ReportMetric(100*(cpuTime(b, pids)-before[name]).Seconds()/time.Since(began).Seconds(), "%core-"+name)
	}
	b.ReportMetric(0, "ns/op")
}

func cpuTime(b *testing.B, pids []int) (total time.Duration) {
	const tick = 10 * time.Millisecond
	for _, pid := range pids {
		stat := kit.ReadFile(b, fmt.Sprintf("/proc/%d/stat", pid))
		// After the program's name, these two fields are its user and its system time.
		for _, field := range strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:])[11:13] {
			ticks, err := strconv.Atoi(field)
			kit.Must(b, err)
			total += time.Duration(ticks) * tick
		}
	}
	return total
}
