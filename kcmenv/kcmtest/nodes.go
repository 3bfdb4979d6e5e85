package kcmtest

import "github.com/kcmenv/envtest-kcm/kcmenv"

// LoseNode makes a simulated node unreachable, and has its pods evicted without the wait of their default
// toleration. They stay terminating, since no kubelet confirms their deletion. A pod that tolerates the
// loss for ever stays, as a DaemonSet's does, and one with a time of its own is evicted after that time.
//
// The node comes back in the test's cleanup, after the report. Other tests' pods on it are
// evicted too, so a test that loses a node cannot run in parallel with them.
func LoseNode(t T, env *kcmenv.Environment, name string) {
	t.Helper()
	c := running(t, env, "LoseNode")
	if c == nil {
		return
	}
	ctx, cancel := limit(t, c)
	defer cancel()
	err := c.LoseNode(ctx, name)
	// A call that fails may have got as far as the node.
	t.Cleanup(func() {
		t.Helper()
		// If the test has failed, this first gathers the report, as any use of the environment does.
		if !stillThere(env, c) {
			return
		}
		ctx, cancel := limit(t, c)
		defer cancel()
		if problem := c.RecoverNode(ctx, name); problem != nil && err == nil {
			t.Errorf("kcmtest.LoseNode: bring the node back: %v", problem)
		}
	})
	if err != nil {
		t.Fatalf("kcmtest.LoseNode: %v", err)
	}
}
