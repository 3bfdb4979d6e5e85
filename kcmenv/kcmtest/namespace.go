package kcmtest

import (
	"regexp"
	"strings"

	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// maxPrefix leaves room in 63 characters for a dash and the API server's five.
const maxPrefix = 57

// Namespace creates a namespace with a unique name that begins with the test's,
// and waits for what the chosen controllers put into one.
//
// If the test fails, its cleanup first reports what happened in the namespace, as
// ReportOnFailure does, so this suits parallel tests.
//
// The cleanup deletes it as FastNamespaceDeletion and FinishPodDeletion
// would, whether or not they are set. If it is still there after 15 seconds, the
// test fails with the reasons. On a cluster that kcmenv did not start, nothing is
// forced, and the limit is two minutes.
func Namespace(t T, env *kcmenv.Environment) string {
	t.Helper()
	c := running(t, env, "Namespace")
	if c == nil {
		return ""
	}
	ctx, cancel := limit(t, c)
	defer cancel()
	namespace, err := c.CreateNamespace(ctx, prefix(t.Name()))
	if err != nil {
		t.Fatalf("create a namespace: %v", err)
		return ""
	}
	window := c.Reporter().OpenNamespace(testOf(t), namespace.Name)
	t.Cleanup(func() {
		t.Helper()
		defer window.Namespaces.End(namespace.Name)
		if !stillThere(env, c) {
			return // It went with its cluster.
		}
		reportIfFailed(t, c, window)
		ctx, cancel := limit(t, c)
		defer cancel()
		if err := c.RemoveNamespace(ctx, namespace); err != nil {
			t.Errorf("delete the test's namespace: %s", window.Abridge(err.Error(), testOf(t)))
		}
	})
	if err := c.AwaitNamespace(ctx, namespace.Name); err != nil {
		t.Fatalf("set up namespace %s: %v", namespace.Name, err)
	}
	return namespace.Name
}

var notInLabel = regexp.MustCompile(`[^a-z0-9]+`)

func prefix(testName string) string {
	name := strings.Trim(notInLabel.ReplaceAllString(strings.ToLower(testName), "-"), "-")
	if name = strings.TrimRight(name[:min(len(name), maxPrefix)], "-"); name == "" {
		name = "test"
	}
	return name + "-"
}
