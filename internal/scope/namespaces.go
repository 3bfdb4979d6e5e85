package scope

import (
	"maps"
	"slices"
	"sync"
)

// Namespaces tracks which test owns each namespace that kcmtest created.
type Namespaces struct {
	// claimedElsewhere returns the namespaces of the tests in other processes that share the cluster.
	claimedElsewhere func() []string

	mu   sync.Mutex
	live map[string]Test
	// ended holds the namespaces that have been cleaned up. Each has already been reported
	// on, unless its test passed.
	ended map[string]Test
	// elsewhere holds the answers so far. A namespace is claimed before it exists, so they are final.
	elsewhere map[string]bool
	// operating holds the custom tests that have run a manager.
	operating []Test
	waiting   []waiter
}

// NewNamespaces returns Namespaces that has none yet.
func NewNamespaces(claimedElsewhere func() []string) *Namespaces {
	return &Namespaces{claimedElsewhere: claimedElsewhere, live: map[string]Test{}, ended: map[string]Test{}, elsewhere: map[string]bool{"": false}}
}

type waiter struct {
	test Test
	run  func()
}

// Add notes a namespace that a test is about to create.
func (n *Namespaces) Add(namespace string, test Test) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.live[namespace] = test
}

// End notes that a namespace has been cleaned up. If it was its test's last, End runs the
// functions that were passed to AfterTheLast for that test.
func (n *Namespaces) End(namespace string) {
	n.mu.Lock()
	test := n.live[namespace]
	delete(n.live, namespace)
	n.ended[namespace] = test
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

// owner returns the test of this process that made a namespace, if one did.
func (n *Namespaces) owner(namespace string) (owner Test, live, known bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if owner, live = n.live[namespace]; live {
		return owner, true, true
	}
	owner, known = n.ended[namespace]
	return owner, false, known
}

func (n *Namespaces) isElsewhere(namespace string) bool {
	n.mu.Lock()
	elsewhere, asked := n.elsewhere[namespace]
	n.mu.Unlock()
	if asked {
		return elsewhere
	}
	elsewhere = slices.Contains(n.claimedElsewhere(), namespace)
	n.mu.Lock()
	defer n.mu.Unlock()
	n.elsewhere[namespace] = elsewhere
	return elsewhere
}

// Own returns the live namespaces of a test and of its parents.
func (n *Namespaces) Own(test Test) []string {
	return slices.DeleteFunc(n.Live(), func(namespace string) bool { return !n.UsedBy(test)(namespace) })
}

// UsedBy returns what a test may be using: everything but the namespaces of other tests, which
// include its subtests, and those that have been cleaned up.
func (n *Namespaces) UsedBy(test Test) Func {
	return func(home string) bool {
		if owner, live, known := n.owner(home); known {
			return live && (test.Alone || owner.Contains(test))
		}
		return !n.isElsewhere(home)
	}
}

// ReachOf returns what is affected by something that a test sets up, such as a manager: everything
// but the namespaces of tests that it does not serve.
func (n *Namespaces) ReachOf(test Test) Func {
	return func(home string) bool {
		if owner, _, known := n.owner(home); known {
			return n.Serves(test, owner)
		}
		return !n.isElsewhere(home)
	}
}

// Operates notes that a test runs a manager.
func (n *Namespaces) Operates(test Test) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if test.Custom && !slices.Contains(n.operating, test) {
		n.operating = append(n.operating, test)
	}
}

// Serves reports whether what one test has set up is for another too, as it is for its parents and
// subtests. Nothing shows how a custom T is related to others, so it counts as related, unless it runs a
// manager of its own.
func (n *Namespaces) Serves(test, other Test) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return test.related(other) || (test.Custom || other.Custom) && !slices.Contains(n.operating, other)
}

// Live returns the namespaces that have not been cleaned up yet.
func (n *Namespaces) Live() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Sorted(maps.Keys(n.live))
}
