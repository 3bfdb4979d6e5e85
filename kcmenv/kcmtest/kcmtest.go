// Package kcmtest ties a [kcmenv.Environment] to the life of a test. It works
// with the testing package, in parallel tests too, and with Ginkgo.
package kcmtest

import (
	"context"
	"regexp"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/report"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const (
	// ownTimeout limits each operation on a cluster that kcmenv started. Namespaces are
	// deleted at once there, so only a finalizer can take time.
	ownTimeout = 15 * time.Second
	// existingTimeout is the limit on any other cluster. It allows for the namespace
	// controller's delay and for real pods.
	existingTimeout = 2 * time.Minute
	// reportingTime is reserved before the test binary's deadline, to explain a failure.
	reportingTime = 6 * time.Second
)

// T is the part of a test that this package uses. [testing.T], [testing.B] and
// GinkgoT() all satisfy it.
type T interface {
	Cleanup(func())
	Errorf(format string, args ...any)
	Failed() bool
	Fatalf(format string, args ...any)
	Helper()
	Logf(format string, args ...any)
	Name() string
}

// Start starts env, and fails the test if it cannot. It stops env in the test's cleanup. If
// the test has failed by then, it first logs a report, as [ReportOnFailure] does.
func Start(t T, env *kcmenv.Environment) *rest.Config {
	t.Helper()
	if env == nil {
		t.Fatalf("kcmtest.Start: the environment is nil; use &kcmenv.Environment{} for the defaults")
		return nil
	}
	config, err := env.Start()
	if err != nil {
		t.Fatalf("start the environment: %v", err)
		return nil
	}
	t.Cleanup(func() {
		t.Helper()
		if err := env.Stop(); err != nil {
			t.Errorf("stop the environment: %v", err)
		}
	})
	ReportOnFailure(t, env)
	return config
}

// ReportOnFailure logs a report of what happened in the cluster if the test fails. Call it
// at the start of a test or spec, for example in a top-level BeforeEach.
//
// The report is logged in the test's cleanup, but shows the cluster as it was when the test failed,
// before any tear-down. It lists what RBAC refused, what the controllers deleted and why, Warning
// Events, and what is stuck or not ready. It begins with what the test asked for last. It leaves out
// namespaces that [Namespace] created for other tests, and anything already reported for this test.
func ReportOnFailure(t T, env *kcmenv.Environment) {
	t.Helper()
	c := running(t, env, "ReportOnFailure")
	if c == nil {
		return
	}
	failure := awaitFailure(t, c, c.Reports().Open(testOf(t)))
	t.Cleanup(func() {
		t.Helper()
		// A test may have stopped the environment, and perhaps started it again.
		now, err := access.Cluster(env)
		if now == c || failure.ClusterGone() {
			reportIfFailed(t, failure)
		} else if err == nil {
			reportIfFailed(t, awaitFailure(t, now, now.Reports().OpenAtStart(testOf(t))))
		}
	})
}

func awaitFailure(t T, c *cluster.Cluster, window report.Window) *report.Failure {
	return window.AwaitFailure(t.Failed, func() (context.Context, context.CancelFunc) { return limit(t, c) })
}

func reportIfFailed(t T, failure *report.Failure) {
	t.Helper()
	failure.Close()
	if !t.Failed() {
		return
	}
	if text := failure.Report(testOf(t)); text != "" {
		t.Logf("%s", text)
	}
}

// Client returns an uncached client that has administrator rights and uses env.Scheme.
func Client(t T, env *kcmenv.Environment) client.Client {
	t.Helper()
	if running(t, env, "Client") == nil {
		return nil
	}
	c, err := client.NewWithWatch(env.Config, client.Options{Scheme: env.Scheme})
	if err != nil {
		t.Fatalf("make a client: %v", err)
	}
	return c
}

// running returns env's cluster. If env is not running, it fails the test and returns nil.
func running(t T, env *kcmenv.Environment, caller string) *cluster.Cluster {
	t.Helper()
	if env != nil {
		if c, err := access.Cluster(env); err == nil {
			return c
		}
	}
	t.Fatalf("kcmtest.%s: the environment is not running; start it first", caller)
	return nil
}

func stillThere(env *kcmenv.Environment, c *cluster.Cluster) bool {
	now, _ := access.Cluster(env)
	return now == c || c.Existing()
}

var goTestName = regexp.MustCompile(`^(Test|Benchmark|Fuzz)`)

// testOf describes t. It recognizes Ginkgo by a method that only GinkgoT() has. Ginkgo runs parallel
// specs in separate processes, so a spec is always alone in its process.
func testOf(t T) scope.Test {
	_, ginkgo := t.(interface{ ParallelProcess() int })
	return scope.Test{Name: t.Name(), Alone: ginkgo, Custom: !ginkgo && (t.Name() == "TestMain" || !goTestName.MatchString(t.Name()))}
}

func limit(t T, c *cluster.Cluster) (context.Context, context.CancelFunc) {
	if c.Features().Foreign {
		return within(t, existingTimeout)
	}
	return within(t, ownTimeout)
}

// within returns a context that ends after a time, or shortly before the test binary's deadline.
func within(t T, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timed, ok := t.(interface{ Deadline() (time.Time, bool) }); ok {
		if deadline, has := timed.Deadline(); has {
			timeout = min(timeout, max(time.Until(deadline)-reportingTime, time.Second))
		}
	}
	return context.WithTimeout(context.Background(), timeout)
}
