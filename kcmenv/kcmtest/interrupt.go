package kcmtest

import (
	"math"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/interrupt"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// Interrupt runs scenario undisturbed, and then once for each fault at each write that the
// operator made, each time in a new namespace. The test fails if any run ends differently.
// ignore names what may differ, such as "Database.status.lastError" or "Secret".
//
// These are the faults:
//   - the write happens, and the operator crashes;
//   - the write is refused with a server error, or with a conflict if it has a resource version;
//   - the write happens, and its reply is lost;
//   - the write happens, and the next reconcile does not find it in the cache.
//
// After each run, Interrupt settles and fires the operator's timers. It then compares the objects, and how
// often each was created and deleted. Values that differ between undisturbed runs do not count. A run also
// ends differently if the scenario fails t, or if the operator does not settle. Interrupt fails too if the
// operator makes no writes, or if the test's deadline comes before the last case.
//
// Each run begins with a restart, as by [Restart]. Afterwards, Interrupt removes what the run has created, in
// any namespace or none, and undoes its other writes. The scenario must reset what it keeps outside the
// cluster. It should call [Settle] between its steps.
//
// If KCM_INTERRUPT is set, as a failure prints it, only that case is run.
func Interrupt(t T, env *kcmenv.Environment, scenario func(namespace string), ignore ...string) {
	t.Helper()
	c := running(t, env, "Interrupt")
	if c == nil {
		return
	}
	ctx, cancel := within(t, math.MaxInt64)
	defer cancel()
	test := testOf(t)
	err := interrupt.Job{
		Cluster: c, Test: test, T: t, Scenario: scenario, Ignore: ignore,
		Only: config.ReadVariables().InterruptCase(), NewName: func() string { return namespaceName(t) },
	}.Run(ctx)
	if err == nil {
		return
	}
	// Ginkgo shows only the first failure of a spec, which may have been one of the scenario's.
	if test.Alone {
		t.Logf("kcmtest.Interrupt: %v", err)
	}
	t.Errorf("kcmtest.Interrupt: %v", err)
}
