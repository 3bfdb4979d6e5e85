package kcmtest

import (
	"github.com/kcmenv/envtest-kcm/internal/interrupt"
	"github.com/kcmenv/envtest-kcm/internal/settle"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// Settle waits until neither the operator nor the cluster has anything left to do. After it returns,
// nothing changes for two seconds unless the test acts, so plain assertions can follow, including
// that something did not happen. The operator is every manager from [Manager] that serves the test.
//
// Settle waits for:
//   - each reconcile that is running or queued, and the Events that it has recorded;
//   - each handler and cache of the operator's to see the API server's current state;
//   - a reconcile that has failed, which it retries at least once a second;
//   - a RequeueAfter that is due within two seconds, until it has run and changed nothing for a
//     second, or has changed something five times in a row at intervals of a second or more;
//   - the cluster's controllers, the scheduler and the simulated nodes, with their short timers.
//
// These are settled:
//   - a reconcile that waits for a longer RequeueAfter, which [Requeue] fires;
//   - a terminal error, and one that [ExpectError] or [Refuse] accounts for;
//   - a stable state that is not ready, such as a crashing pod or an object that a finalizer holds;
//   - anything in a namespace that [Namespace] created for another test.
//
// These escape it:
//   - goroutines and runnables, and what a channel source has not queued yet;
//   - the operator's own clients, caches and managers, outside a reconcile;
//   - Leases, and Events that Kubernetes' controllers repeat;
//   - Kubernetes' long timers, such as a quota's recount or a toleration's end.
//
// Settle fails the test at once if a reconcile has panicked, and after about five seconds if one keeps
// failing, if the operator is in a hot loop, or if RBAC refuses it. That takes longer if the reconciles are
// slow, or while the cluster is making progress. It waits 30 seconds for one reconcile, and two minutes in all.
//
// It also fails if it cannot know: if a controller cannot be watched, if kcmenv has
// no audit log of the cluster, or if there is no manager but something else watches through env.Config.
func Settle(t T, env *kcmenv.Environment) {
	t.Helper()
	await(t, env, "Settle", settle.Subject.Settle)
}

// Requeue runs, now and once, each reconcile that is waiting for a timer. Then it settles, as [Settle]
// does. It does not move the clock, so a reconciler that compares times still sees the real ones.
func Requeue(t T, env *kcmenv.Environment) {
	t.Helper()
	await(t, env, "Requeue", settle.Subject.Requeue)
}

// Restart stops the operator, and runs its setup again on a new manager. Then it settles, as [Settle] does.
//
// A manager that [Manager] returned earlier stays stopped, and so does its cache. If the manager is a parent
// test's or the suite's, it restarts for every test that it serves.
func Restart(t T, env *kcmenv.Environment) {
	t.Helper()
	await(t, env, "Restart", settle.Subject.Restart)
}

func await(t T, env *kcmenv.Environment, caller string, wait interrupt.Wait) {
	t.Helper()
	c := running(t, env, caller)
	if c == nil {
		return
	}
	ctx, cancel := within(t, settle.Limit)
	defer cancel()
	if err := interrupt.Await(ctx, c.Subject(testOf(t)), wait); err != nil {
		t.Fatalf("kcmtest.%s: %v", caller, err)
	}
}
