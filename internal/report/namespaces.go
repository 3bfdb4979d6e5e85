package report

import (
	"maps"
	"slices"
	"strings"
	"sync"
)

// A Test is a Go test or a Ginkgo spec.
type Test struct {
	Name string
	// Alone is set if no other test of this process runs at the same time, as in Ginkgo.
	Alone bool
}

// contains reports whether other is this test, or one of its subtests.
func (t Test) contains(other Test) bool {
	return t.Name == other.Name || strings.HasPrefix(other.Name, t.Name+"/")
}

// Namespaces tracks which test owns each namespace that kcmtest created. The zero value is empty.
type Namespaces struct {
	mu   sync.Mutex
	live map[string]Test
	// ended holds the namespaces that have been cleaned up. Each has already been reported
	// on, unless its test passed.
	ended   map[string]bool
	waiting []waiter
}

type waiter struct {
	test Test
	run  func()
}

// Add notes a test's new namespace.
func (n *Namespaces) Add(namespace string, test Test) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.live == nil {
		n.live, n.ended = map[string]Test{}, map[string]bool{}
	}
	n.live[namespace] = test
}

// End notes that a namespace has been cleaned up. If it was its test's last, End runs the
// functions that were passed to AfterTheLast for that test.
func (n *Namespaces) End(namespace string) {
	n.mu.Lock()
	test := n.live[namespace]
	delete(n.live, namespace)
	n.ended[namespace] = true
	n.mu.Unlock()
	n.releaseIfDone(test)
}

// AfterTheLast calls run once the test has no namespace left, or at once if it has none now.
func (n *Namespaces) AfterTheLast(test Test, run func()) {
	n.mu.Lock()
	n.waiting = append(n.waiting, waiter{test: test, run: run})
	n.mu.Unlock()
	n.releaseIfDone(test)
}

// StopWaiting runs the functions that earlier Ginkgo specs passed to AfterTheLast and that
// are still waiting. This is needed because a namespace created in a container's BeforeAll
// appears to belong to the container's first spec, but outlives that spec.
func (n *Namespaces) StopWaiting() { n.release(func(waiting Test) bool { return waiting.Alone }) }

func (n *Namespaces) releaseIfDone(test Test) {
	n.release(func(waiting Test) bool {
		return waiting == test && !slices.Contains(slices.Collect(maps.Values(n.live)), test)
	})
}

// release runs the waiting functions that are due, in the order in which they were added.
func (n *Namespaces) release(due func(Test) bool) {
	n.mu.Lock()
	i := slices.IndexFunc(n.waiting, func(w waiter) bool { return due(w.test) })
	if i < 0 {
		n.mu.Unlock()
		return
	}
	run := n.waiting[i].run
	n.waiting = slices.Delete(n.waiting, i, i+1)
	n.mu.Unlock()
	// Deferred, so that the rest run even if this one fails its spec, which Ginkgo does by
	// panicking.
	defer n.release(due)
	run()
}

// usedBy reports whether a test may be using a namespace, and whether kcmtest created that
// namespace at all.
func (n *Namespaces) usedBy(namespace string, test Test) (used, known bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	owner, live := n.live[namespace]
	return live && (test.Alone || owner.contains(test)), live || n.ended[namespace]
}

// Live returns the namespaces that have not been cleaned up yet.
func (n *Namespaces) Live() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.live))
}
