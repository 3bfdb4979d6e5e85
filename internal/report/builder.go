package report

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

const (
	// These limit the explanation of stuck objects. After so many lines, the rest are only counted.
	briefLines, fullLines = 6, 200
	// exportedCauses is how many terminating objects an export explains.
	exportedCauses = 10
	// firstPass is how long after a namespace's deletion the namespace controller has made its
	// first attempt to empty it. It allows for the timestamp being rounded down to a second.
	firstPass = 7 * time.Second
)

// A Builder gathers the reports on one cluster.
type Builder struct {
	explain.Cluster
	Log        *audit.Log
	Guard      *process.Guard
	Logger     *logging.Logger
	Namespaces *scope.Namespaces

	mu      sync.Mutex
	printed []printed
	// timedOut holds the objects whose deletion a wait has timed out on, with the causes.
	timedOut []explain.Explained
}

// list returns the objects in some namespaces, where "" stands for the whole cluster.
func (b *Builder) list(ctx context.Context, namespaces ...string) (all kube.Listing, _ error) {
	if len(namespaces) == 0 {
		return all, nil
	}
	api, err := b.Client.Discover(ctx)
	if err != nil {
		return all, err
	}
	for _, namespace := range namespaces {
		listing := b.Client.List(ctx, api.Kinds, namespace)
		all.Objects, all.Failed = append(all.Objects, listing.Objects...), append(all.Failed, listing.Failed...)
	}
	return all, nil
}

// state returns why some of the objects are stuck and, if s asks, why others are not ready.
func state(ctx context.Context, cluster explain.Cluster, objects []kube.Object, s Scope) Report {
	limit := fullLines
	if s.Brief {
		limit = briefLines
	}
	r := Report{}
	r.Add(Stuck, cluster.ExplainAll(ctx, kube.Filter(objects, kube.Object.Terminating), limit)...)
	if s.Unready {
		r.Add(Unready, cluster.Unready(ctx, objects)...)
	}
	return r
}

// A Scope says what Survey looks at.
type Scope struct {
	// Namespace is "" for the whole cluster.
	Namespace string
	// Unready adds the objects that are not ready to those that are terminating.
	Unready bool
	// Brief asks for a short survey, for a report that the user did not request.
	Brief bool
}

// Survey reports on the present state of all the objects in a scope.
func (b *Builder) Survey(ctx context.Context, s Scope) (Report, error) {
	b.Record.CatchUp()
	listing, err := b.list(ctx, s.Namespace)
	if err != nil {
		return nil, err
	}
	if s.Namespace != "" {
		itself, exists, err := b.Client.Get(ctx, kube.NamespaceKind(), "", s.Namespace, "")
		if exists {
			listing.Objects = append(listing.Objects, itself)
		} else if err == nil {
			return nil, fmt.Errorf("there is no namespace %q", s.Namespace)
		}
	}
	// Most suites end by deleting their namespaces, so a brief survey has one line for all of those.
	setAside := s.Brief && !b.Fast && b.Status(controllers.Namespace).Runs()
	var namespaces, waiting, others []kube.Object
	for _, o := range listing.Objects {
		switch {
		case !o.Kind.Is("namespaces"):
			others = append(others, o)
		case setAside && o.Terminating() && time.Since(o.DeletionTimestamp.Time) < firstPass:
			waiting = append(waiting, o)
		default:
			namespaces = append(namespaces, o)
		}
	}
	// Namespaces come first, because explaining one also explains its contents.
	r := state(ctx, b.AskedAbout(""), slices.Concat(namespaces, others), s)
	r.Add(Stuck, unlisted(listing.Failed, r.Texts(Stuck))...)
	if len(waiting) > 0 {
		r.Add(Waiting, explain.NameGroup("Namespace", waiting[0].Name, len(waiting))+": the namespace controller starts only after 5s; "+cure.FastNamespaces)
	}
	return r, nil
}

// unlisted returns lines for the failures that have not been said already.
func unlisted(failures []kube.ListError, said []string) (lines []string) {
	refused := 0
	for _, failed := range failures {
		if kube.Refused(failed.Err) {
			refused++
		} else if !strings.Contains(strings.Join(said, "\n"), failed.Kind.GroupResource().String()) {
			lines = append(lines, failed.Error())
		}
	}
	if refused > 0 {
		lines = append(lines, fmt.Sprintf("%d kinds were not looked at, because this user may not list them", refused))
	}
	return lines
}

// scopes returns the namespaces that reports may list, or "" for the whole cluster. A cluster that
// kcmenv did not start also holds other people's objects, so there it is only kcmtest's namespaces.
func (b *Builder) scopes() []string {
	if b.Foreign {
		return b.Namespaces.Live()
	}
	return []string{metav1.NamespaceAll}
}

// NoteWait takes the outcome of a wait for deletion, for Terminating to cover what scopes leaves out.
func (b *Builder) NoteWait(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if stuck := (explain.StuckError{}); errors.As(err, &stuck) && b.Foreign {
		b.timedOut = append(b.timedOut, stuck.Explained...)
	}
}

// Terminating lists every object that is being deleted, and explains the first few. For one that a
// wait has timed out on, it reuses the explanation, because a new one could require listing every kind.
func (b *Builder) Terminating(ctx context.Context) (lines []string, _ error) {
	listing, err := b.list(ctx, b.scopes()...)
	if err != nil {
		return nil, err
	}
	described := sets.New[types.UID]()
	describe := func(o kube.Object, why func() string) {
		if described.Has(o.UID) {
			return
		}
		lines = append(lines, fmt.Sprintf("%s, finalizers %q", o, o.Finalizers))
		if described.Insert(o.UID).Len() <= exportedCauses {
			lines = append(lines, why())
		}
	}
	for _, o := range kube.Filter(listing.Objects, kube.Object.Terminating) {
		describe(o, func() string { return b.Explain(ctx, o) })
	}
	for _, failed := range listing.Failed {
		lines = append(lines, failed.Error())
	}
	b.mu.Lock()
	timedOut := slices.Clone(b.timedOut)
	b.mu.Unlock()
	for _, known := range slices.Backward(timedOut) {
		o, exists, err := b.Client.Get(ctx, known.Kind, known.Namespace, known.Name, known.UID)
		if err != nil {
			return nil, err
		}
		if exists {
			describe(o, func() string { return known.Why })
		}
	}
	return lines, nil
}
