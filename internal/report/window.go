package report

import (
	"context"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// openPatience limits the request that Open makes, so that a suite which has stopped the
// API server on purpose is not delayed for long in each test.
const openPatience = 2 * time.Second

// A Window is the part of a cluster's activity that belongs to one test: what has happened
// since the window was opened, in the namespaces that it covers.
type Window struct {
	*Builder
	test scope.Test
	// namespace, if set, is the only one that the window covers.
	namespace string
	opened    time.Time
	// version is the cluster's resource version when the window was opened, or zero if unknown.
	version uint64
	logs    map[*process.Log]int64
}

// Open opens a window that covers everything except the namespaces of other tests.
func (b *Builder) Open(test scope.Test) Window {
	ctx, cancel := context.WithTimeout(context.Background(), openPatience)
	defer cancel()
	w := b.OpenNamespace(test, "")
	if list, err := b.Client.Metadata.Resource(kube.NamespaceKind().GroupVersionResource).List(ctx, metav1.ListOptions{Limit: 1}); err == nil {
		w.version = kube.VersionOf(list.ResourceVersion)
	}
	return w
}

// OpenAtStart is like Open, but the window reaches back to the cluster's start. It is for a
// cluster that was started during the test.
func (b *Builder) OpenAtStart(test scope.Test) Window { return Window{Builder: b, test: test} }

// OpenNamespace opens a window that covers only a namespace that the test has just created.
func (b *Builder) OpenNamespace(test scope.Test, namespace string) Window {
	// Audit events that are still unread belong to the previous test.
	b.Record.CatchUp()
	b.Record.BeginTest()
	b.Namespaces.StopWaiting()
	w := Window{Builder: b, test: test, namespace: namespace, opened: time.Now(), logs: map[*process.Log]int64{}}
	for _, log := range b.Guard.Logs() {
		w.logs[log] = log.Size()
	}
	return w
}

// covers reports whether the window includes a namespace. "" stands for cluster-scoped objects.
func (w Window) covers(namespace string) bool {
	if w.namespace != "" {
		return namespace == w.namespace
	}
	// On a cluster that kcmenv did not start, everything but its own belongs to other people.
	if w.Foreign {
		return slices.Contains(w.Namespaces.Own(w.test), namespace)
	}
	return w.Namespaces.UsedBy(w.test)(namespace) && !w.leftOver(namespace)
}

// leftOver reports whether an earlier test has deleted a namespace, and this one has not asked for it.
func (w Window) leftOver(namespace string) bool {
	itself := audit.RefOf(kube.Named(kube.NamespaceKind(), "", namespace))
	return w.Record.NamespaceDeletedBefore(namespace, w.opened) && !w.Record.Polls().ReadSince(itself, w.opened)
}

// listed returns the namespaces to list, or "" for the whole cluster.
func (w Window) listed() []string {
	if w.namespace != "" {
		return []string{w.namespace}
	}
	return slices.DeleteFunc(w.scopes(), func(namespace string) bool { return namespace != "" && !w.covers(namespace) })
}
