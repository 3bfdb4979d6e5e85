// Package kcmtest ties a [kcmenv.Environment] to the life of a test. It works
// with the testing package, in parallel tests too, and with Ginkgo.
package kcmtest

import (
	"context"
	"regexp"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const (
	// ownTimeout is for a namespace that goes by the fast path, so only a finalizer takes time.
	ownTimeout = 15 * time.Second
	// existingTimeout allows for a real namespace controller and real pods.
	existingTimeout = 2 * time.Minute
	// reportingTime is kept in hand before the test binary's deadline, to explain a failure.
	reportingTime = 6 * time.Second

	// maxPrefix leaves room in 63 characters for a dash and the API server's five.
	maxPrefix = 57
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

// Start starts env, or fails the test, and stops it in the test's cleanup. If the
// test has failed by then, it logs what RBAC refused, what the controllers deleted
// and why, and the end of each process's log.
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
		if c, err := access.Cluster(env); err == nil && t.Failed() {
			denials, err := env.Denials()
			if err != nil && !c.Existing() {
				t.Logf("%v", err)
			}
			for _, denial := range denials {
				t.Logf("RBAC denial: %s", denial)
			}
			t.Logf("%s", c.Report())
		}
		if err := env.Stop(); err != nil {
			t.Errorf("stop the environment: %v", err)
		}
	})
	return config
}

// Namespace creates a namespace with a unique name that begins with the test's,
// and waits for what the chosen controllers put into one.
//
// The test's cleanup deletes it as FastNamespaceDeletion and FinishPodDeletion
// would, whether or not they are set. If it is still there after 15 seconds, the
// test fails with the reasons. On an existing cluster nothing is forced, and the
// limit is two minutes.
func Namespace(t T, env *kcmenv.Environment) string {
	t.Helper()
	var c *cluster.Cluster
	if env != nil {
		c, _ = access.Cluster(env)
	}
	if c == nil {
		t.Fatalf("kcmtest.Namespace: the environment is not running; start it first")
		return ""
	}
	ctx, cancel := limit(t, c)
	defer cancel()
	namespace, err := c.CreateNamespace(ctx, prefix(t.Name()))
	if err != nil {
		t.Fatalf("create a namespace: %v", err)
		return ""
	}
	t.Cleanup(func() {
		t.Helper()
		if now, _ := access.Cluster(env); now != c && !c.Existing() {
			return // It went with its cluster.
		}
		ctx, cancel := limit(t, c)
		defer cancel()
		if err := c.RemoveNamespace(ctx, namespace); err != nil {
			t.Errorf("delete the test's namespace: %v", err)
		}
	})
	if err := c.AwaitNamespace(ctx, namespace.Name); err != nil {
		t.Fatalf("set up namespace %s: %v", namespace.Name, err)
	}
	return namespace.Name
}

func limit(t T, c *cluster.Cluster) (context.Context, context.CancelFunc) {
	timeout := ownTimeout
	if c.Existing() {
		timeout = existingTimeout
	}
	if timed, ok := t.(interface{ Deadline() (time.Time, bool) }); ok {
		if deadline, has := timed.Deadline(); has {
			timeout = min(timeout, max(time.Until(deadline)-reportingTime, time.Second))
		}
	}
	return context.WithTimeout(context.Background(), timeout)
}

var notInLabel = regexp.MustCompile(`[^a-z0-9]+`)

func prefix(testName string) string {
	name := strings.Trim(notInLabel.ReplaceAllString(strings.ToLower(testName), "-"), "-")
	if name = strings.TrimRight(name[:min(len(name), maxPrefix)], "-"); name == "" {
		name = "test"
	}
	return name + "-"
}
