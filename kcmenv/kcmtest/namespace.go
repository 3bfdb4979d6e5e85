package kcmtest

import (
	"regexp"
	"strings"

	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const (
	suffixLength = 5
	// maxPrefix leaves room, within a namespace name's 63 characters, for a dash and the random suffix.
	maxPrefix = 63 - 1 - suffixLength
)

// Namespace creates a namespace and returns its name, which is unique and begins with the
// test's name. It waits for the objects that the running controllers add to every
// namespace, such as the default ServiceAccount.
//
// If the test fails, its cleanup first logs a report, as [ReportOnFailure] does. The report
// covers only this namespace, which makes it suitable for parallel tests.
//
// The cleanup then deletes the namespace as if FastNamespaceDeletion and FinishPodDeletion
// were set. If the namespace still exists after 15 seconds, the test fails with the
// reasons. On a cluster that kcmenv did not start, the deletion is left to the cluster, and
// the limit is two minutes.
func Namespace(t T, env *kcmenv.Environment) string {
	t.Helper()
	c := running(t, env, "Namespace")
	if c == nil {
		return ""
	}
	ctx, cancel := limit(t, c)
	defer cancel()
	namespace, err := c.CreateNamespace(ctx, testOf(t), namespaceName(t))
	if err != nil {
		t.Fatalf("create a namespace: %v", err)
		return ""
	}
	failure := awaitFailure(t, c, c.Reports().OpenNamespace(testOf(t), namespace.Name))
	t.Cleanup(func() {
		t.Helper()
		defer c.Namespaces().End(namespace.Name)
		defer c.Operator().Forget(namespace.Name)
		if !stillThere(env, c) {
			return // The namespace disappeared with its cluster.
		}
		reportIfFailed(t, failure)
		// A refusal that is older than the namespace would last longer, and could hold up a finalizer.
		c.Operator().LiftAll(testOf(t))
		ctx, cancel := limit(t, c)
		defer cancel()
		if err := c.RemoveNamespace(ctx, namespace); err != nil {
			t.Errorf("delete the test's namespace: %s", failure.Abridge(err.Error(), testOf(t)))
		}
	})
	if err := c.AwaitNamespace(ctx, namespace.Name); err != nil {
		t.Fatalf("set up namespace %s: %v", namespace.Name, err)
	}
	return namespace.Name
}

var notInLabel = regexp.MustCompile(`[^a-z0-9]+`)

func namespaceName(t T) string {
	name := strings.Trim(notInLabel.ReplaceAllString(strings.ToLower(t.Name()), "-"), "-")
	if name = strings.TrimRight(name[:min(len(name), maxPrefix)], "-"); name == "" {
		name = "test"
	}
	return name + "-" + rand.String(suffixLength)
}
