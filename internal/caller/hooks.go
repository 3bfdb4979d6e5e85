package caller

import (
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// These end the stacks of a Ginkgo node and of a subtest. Each node has a goroutine of its own, but only one runs at a time.
const (
	ginkgoNode = "\ncreated by github.com/onsi/ginkgo/v2/internal.(*Suite).runNode"
	subtestOf  = "\ncreated by testing.(*T).Run in goroutine "
)

// A Stage is how far a test has got.
type Stage int

const (
	// Running is a test that can go on even if it has failed.
	Running Stage = iota
	// Ending is a test that can only tear down if it has failed.
	Ending
	// Panicking is a test whose deferred calls run after a panic. That is how a Ginkgo spec fails.
	Panicking
)

// Hooks are functions that run only on the goroutine of the test that added them, or of its subtests. So
// they may call that test's methods, which under Ginkgo no other goroutine can do safely. The zero value has none.
type Hooks struct {
	mu    sync.Mutex
	hooks []*hook
}

type hook struct {
	test string
	run  func(Stage)
}

// testOf returns what the stacks of one test's body and tear-down have in common.
func testOf(stack string) string {
	if strings.Contains(stack, ginkgoNode) {
		return ginkgoNode
	}
	return goroutineOf(stack)
}

func stageOf(stack string) Stage {
	switch has := func(text string) bool { return strings.Contains(stack, text) }; {
	case has("\npanic("):
		return Panicking
	case has(ginkgoNode), has("\nruntime.Goexit("), has("\ntesting.(*common).runCleanup("):
		return Ending
	default:
		return Running
	}
}

// Add adds a hook for the calling test.
func (h *Hooks) Add(run func(Stage)) (remove func()) {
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
			hook.run(stageOf(stack))
		} else if strings.Contains(stack, subtestOf+hook.test+"\n") {
			hook.run(Running)
		}
	}
}
