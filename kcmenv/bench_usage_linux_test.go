package kcmenv_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"sigs.k8s.io/yaml"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// BenchmarkIdleMemory adds up the proportional set size of the two idle controller-manager processes.
func BenchmarkIdleMemory(b *testing.B) {
	env := &kcmenv.Environment{CRDs: testCRDs()}
	start(b, env).Cascade("default")
	most := 0.0
	for b.Loop() {
		time.Sleep(2 * time.Second)
		sum := 0.0
		for pid := range kit.Processes(b, runDir(env), kit.Manager) {
			sum += megabytes(pid)
		}
		most = max(most, sum)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(most, "MB")
}

var proportionalSet = regexp.MustCompile(`Pss: +(\d+)`)

// megabytes returns a process's proportional set size, which is zero once it has ended.
func megabytes(pid int) float64 {
	rollup, _ := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	kilobytes := 0
	if match := proportionalSet.FindSubmatch(rollup); match != nil {
		kilobytes, _ = strconv.Atoi(string(match[1]))
	}
	return float64(kilobytes) * 1024 / 1e6
}

// family returns a process and all its descendants.
func family(pid int) []int {
	pids := []int{pid}
	lists, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", pid))
	for _, list := range lists {
		children, _ := os.ReadFile(list) // The thread may have ended.
		for _, field := range strings.Fields(string(children)) {
			child, _ := strconv.Atoi(field)
			pids = append(pids, family(child)...)
		}
	}
	return pids
}

// largeCRDs writes n CRDs of public operators into a folder. It takes those of over 20 kB,
// and repeats them in other groups as often as needed.
func largeCRDs(b *testing.B, n int) string {
	var paths []string
	for module, pattern := range map[string]string{
		"github.com/prometheus-operator/prometheus-operator@v0.85.0": "example/prometheus-operator-crd/*.yaml",
		"sigs.k8s.io/cluster-api@v1.11.1":                            "config/crd/bases/*.yaml",
		"sigs.k8s.io/gateway-api@v1.3.0":                             "config/crd/experimental/gateway*.yaml",
	} {
		var downloaded struct{ Dir string }
		kit.Must(b, json.Unmarshal([]byte(kit.Go(b, "-C", b.TempDir(), "mod", "download", "-json", module)), &downloaded))
		matches, err := filepath.Glob(filepath.Join(downloaded.Dir, pattern))
		kit.Must(b, err)
		paths = append(paths, slices.DeleteFunc(matches, func(path string) bool { return len(kit.ReadFile(b, path)) < 20_000 })...)
	}
	slices.Sort(paths)
	dir := b.TempDir()
	for i := range n {
		var crd apiextensionsv1.CustomResourceDefinition
		kit.Must(b, yaml.Unmarshal([]byte(kit.ReadFile(b, paths[i%len(paths)])), &crd))
		crd.Spec.Group = fmt.Sprintf("%s.copy%d.example.com", crd.Spec.Group, i/len(paths))
		crd.Name = crd.Spec.Names.Plural + "." + crd.Spec.Group
		text, err := yaml.Marshal(crd)
		kit.Must(b, err)
		kit.WriteFile(b, filepath.Join(dir, crd.Name+".yaml"), string(text))
	}
	return dir
}

// BenchmarkPeakMemory samples the proportional set size of a suite's process and all that it starts.
func BenchmarkPeakMemory(b *testing.B) {
	crds, suite := largeCRDs(b, 60), filepath.Join(b.TempDir(), "suite")
	kit.Go(b, "build", "-o", suite, "./hack/smallsuite")
	peak := func(library string) func() float64 {
		return func() (most float64) {
			cmd, ended := exec.Command(suite, library, crds), make(chan error)
			cmd.Stderr = os.Stderr
			kit.Must(b, cmd.Start())
			go func() { ended <- cmd.Wait() }()
			for {
				select {
				case err := <-ended:
					kit.Must(b, err)
					return most
				case <-time.After(100 * time.Millisecond):
					sum := 0.0
					for _, pid := range family(cmd.Process.Pid) {
						sum += megabytes(pid)
					}
					most = max(most, sum)
				}
			}
		}
	}
	compareIn(b, "MB", peak("kcmenv"), peak("envtest"))
}

// BenchmarkStuckNamespaces measures the CPU time of all processes over the 30 seconds that follow the deletions.
func BenchmarkStuckNamespaces(b *testing.B) {
	idle := func(fast bool) func() float64 {
		return func() float64 {
			env := &kcmenv.Environment{FastNamespaceDeletion: fast}
			c := kit.NewClient(b, mustStart(b, env))
			defer func() { kit.Must(b, env.Stop()) }()
			for i := range 50 {
				namespace := c.Add(kit.Namespace(fmt.Sprint("stuck-", i)))
				c.Add(kit.Held(kit.ConfigMap(namespace.GetName(), "held")))
				c.Remove(namespace)
			}
			pids := family(os.Getpid())
			before := cpuTime(b, pids)
			time.Sleep(30 * time.Second)
			return (cpuTime(b, pids) - before).Seconds()
		}
	}
	compareIn(b, "s", idle(true), idle(false))
}

// BenchmarkNodesIdle reports the share of one core that an idle cluster uses, with
// no nodes and with 1,000 pods. The kubelet is in this process.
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
		empty := megabytes(scheduler)
		runPods(b, env, 1000)
		reportIdleCPU(b, env, map[string][]int{"scheduler": {scheduler}})
		b.ReportMetric(empty, "MB-scheduler-empty")
		b.ReportMetric(megabytes(scheduler), "MB-scheduler")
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
