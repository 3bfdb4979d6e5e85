package report

import (
	"maps"
	"slices"
	"strings"
	"sync"
)

// A Test is a test or a spec.
type Test struct {
	Name string
	// Alone is set if no other test of this process runs at the same time, as in Ginkgo.
	Alone bool
}

// contains reports whether other is this test, or one of its subtests.
func (t Test) contains(other Test) bool {
	return t.Name == other.Name || strings.HasPrefix(other.Name, t.Name+"/")
}

// Namespaces tells which test each namespace from kcmtest belongs to. The zero value is empty.
type Namespaces struct {
	mu   sync.Mutex
	live map[string]Test
	// ended holds those that have been reported on, or whose test has passed.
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

// End notes that a namespace has been cleaned up, and runs what has waited for that.
func (n *Namespaces) End(namespace string) {
	n.mu.Lock()
	test := n.live[namespace]
	delete(n.live, namespace)
	n.ended[namespace] = true
	n.mu.Unlock()
	n.releaseIfDone(test)
}

// AfterTheLast runs a function once a test has no namespace left, which may be now.
func (n *Namespaces) AfterTheLast(test Test, run func()) {
	n.mu.Lock()
	n.waiting = append(n.waiting, waiter{test: test, run: run})
	n.mu.Unlock()
	n.releaseIfDone(test)
}

// StopWaiting runs what earlier specs have left waiting. A namespace that a Ginkgo
// container made in BeforeAll passes for that of its first spec, and outlives it.
func (n *Namespaces) StopWaiting() { n.release(func(waiting Test) bool { return waiting.Alone }) }

func (n *Namespaces) releaseIfDone(test Test) {
	n.release(func(waiting Test) bool {
		return waiting == test && !slices.Contains(slices.Collect(maps.Values(n.live)), test)
	})
}

// release runs the waiters that are due, in the order in which they came.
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
	// The rest run even if this one fails its spec, which Ginkgo does by panicking.
	defer n.release(due)
	run()
}

// usedBy reports whether kcmtest made a namespace, and if so whether a test may be using it.
func (n *Namespaces) usedBy(namespace string, test Test) (used, known bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	owner, live := n.live[namespace]
	return live && (test.Alone || owner.contains(test)), live || n.ended[namespace]
}

// Live returns those that have not been cleaned up yet.
func (n *Namespaces) Live() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.live))
}
