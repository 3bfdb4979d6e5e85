// Package caller tells, from a goroutine's stack, whether it works for a test or for the operator.
// Both usually share one config, so nothing in their requests shows that.
package caller

import (
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

const deepestFrame = 256

// controllerLoops begin the names of the functions that run controller-runtime's workers, and
// client-go's workers, informers and leader election.
var controllerLoops = []string{"sigs.k8s.io/controller-runtime/pkg/internal/controller.", "k8s.io/apimachinery/pkg/util/wait.BackoffUntil"}

// IsOperator reports whether the calling goroutine is a controller's. A test that calls Reconcile itself is not.
func IsOperator() bool {
	var counters [deepestFrame]uintptr
	for _, counter := range slices.Backward(counters[:runtime.Callers(0, counters[:])]) {
		name := runtime.FuncForPC(counter - 1).Name()
		if slices.ContainsFunc(controllerLoops, func(loop string) bool { return strings.HasPrefix(name, loop) }) {
			return true
		}
	}
	return false
}

// ginkgoNode ends the stack of a Ginkgo node. Each node has a goroutine of its own, but only one runs at a time.
const ginkgoNode = "\ncreated by github.com/onsi/ginkgo/v2/internal.(*Suite).runNode"

// testOf returns what the stacks of one test's body and tear-down have in common.
func testOf(stack string) string {
	if strings.Contains(stack, ginkgoNode) {
		return ginkgoNode
	}
	goroutine, _, _ := strings.Cut(stack, "[")
	return goroutine
}

// Hooks are functions that run only on the goroutine of the test that added them. So they may call
// that test's methods, which under Ginkgo no other goroutine can do safely. The zero value has none.
type Hooks struct {
	mu    sync.Mutex
	hooks []*hook
}

type hook struct {
	test string
	run  func(panicking bool)
}

// Add adds a hook for the calling test. A Ginkgo spec that has failed is panicking while its deferred calls run.
func (h *Hooks) Add(run func(panicking bool)) (remove func()) {
	added := &hook{test: testOf(string(debug.Stack())), run: run}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.hooks = append(h.hooks, added)
	return func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.hooks = slices.DeleteFunc(h.hooks, func(other *hook) bool { return other == added })
	}
}

// Run runs the calling test's hooks, the last added first.
func (h *Hooks) Run() {
	h.mu.Lock()
	hooks := slices.Clone(h.hooks)
	h.mu.Unlock()
	if len(hooks) == 0 {
		return
	}
	stack := string(debug.Stack())
	test := testOf(stack)
	for _, hook := range slices.Backward(hooks) {
		if hook.test == test {
			hook.run(strings.Contains(stack, "\npanic("))
		}
	}
}
