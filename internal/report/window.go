// Package report tells a test that has failed what happened in the cluster while it ran.
package report

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// openPatience keeps an outage that a suite has arranged from holding up each of its tests.
const openPatience = 2 * time.Second

// A Reporter writes the reports of all the tests on one cluster.
type Reporter struct {
	explain.Cluster
	Record     *audit.Record
	Guard      *process.Guard
	Logger     *logging.Logger
	Namespaces *Namespaces
	// Others returns the namespaces of tests in other processes. It may be nil.
	Others func() []string

	mu      sync.Mutex
	printed []printed
}

// A Window is the part of the cluster's life that belongs to one test.
type Window struct {
	*Reporter
	test Test
	// namespace, if set, is the only one that the window covers.
	namespace string
	opened    time.Time
	// version is the cluster's resource version at that time, or zero if that is unknown.
	version uint64
	logs    map[*process.Log]int64
	// others is what Others returned when the report began.
	others []string
}

// Open begins a window on everything but the namespaces of other tests.
func (r *Reporter) Open(test Test) Window {
	ctx, cancel := context.WithTimeout(context.Background(), openPatience)
	defer cancel()
	w := r.open(test, "")
	if list, err := r.Client.Metadata.Resource(kube.NamespaceKind().GroupVersionResource).List(ctx, metav1.ListOptions{Limit: 1}); err == nil {
		w.version = versionOf(list.ResourceVersion)
	}
	return w
}

// OpenAtStart is Open for a cluster that was started during the test.
func (r *Reporter) OpenAtStart(test Test) Window { return Window{Reporter: r, test: test} }

// OpenNamespace begins a window on a namespace that a test has just made.
func (r *Reporter) OpenNamespace(test Test, namespace string) Window {
	r.Namespaces.Add(namespace, test)
	return r.open(test, namespace)
}

func (r *Reporter) open(test Test, namespace string) Window {
	// What is still unread belongs to the test before.
	r.syncRecord()
	r.Record.BeginTest()
	r.Namespaces.StopWaiting()
	w := Window{Reporter: r, test: test, namespace: namespace, opened: time.Now(), logs: map[*process.Log]int64{}}
	for _, log := range r.Guard.Logs() {
		w.logs[log] = log.Size()
	}
	return w
}

func (r *Reporter) syncRecord() {
	if r.Audit != nil {
		r.Audit.CatchUp()
	}
}

// versionOf gives zero for an aggregated API server's version that is no number.
func versionOf(resourceVersion string) uint64 {
	version, _ := strconv.ParseUint(resourceVersion, 10, 64)
	return version
}

// covers reports whether a namespace is the test's business. "" stands for what has no namespace.
func (w Window) covers(namespace string) bool {
	if w.namespace != "" {
		return namespace == w.namespace
	}
	used, known := w.Namespaces.usedBy(namespace, w.test)
	// The rest of an existing cluster belongs to other people.
	return used || !known && !w.Existing && !slices.Contains(w.others, namespace)
}

// scopes returns the namespaces to list, or "" for the whole cluster.
func (w Window) scopes() (namespaces []string) {
	if w.namespace == "" && !w.Existing {
		return []string{""}
	}
	for _, namespace := range w.Namespaces.Live() {
		if w.covers(namespace) {
			namespaces = append(namespaces, namespace)
		}
	}
	return namespaces
}

// home returns the namespace that an object is in, or that it is.
func home(resource, namespace, name string) string {
	if resource == "namespaces" {
		return name
	}
	return namespace
}
