// Package interrupt runs a scenario again and again, with one fault at one of the operator's writes in
// each run, and reports the runs that end differently.
//
// A search makes the runs. It plans its cases from the undisturbed ones, and has package outcome compare
// the rest with those. A run sees every write as the operator's Tap. That is where it places its fault,
// and how its journal knows what to compare, and what to undo afterwards.
package interrupt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/settle"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// A Cluster is the one that the scenario runs on.
type Cluster interface {
	Subject(scope.Test) settle.Subject
	Namespaces() *scope.Namespaces
	CreateNamespace(ctx context.Context, test scope.Test, name string) (*corev1.Namespace, error)
	Sweep(ctx context.Context, namespace kube.Object) error
}

// T is the part of a test that a search uses.
type T interface {
	Failed() bool
	Helper()
	Logf(format string, args ...any)
}

type skipper interface {
	Skipped() bool
	SkipNow()
}

// A Job is one call of kcmtest.Interrupt.
type Job struct {
	Cluster  Cluster
	Test     scope.Test
	T        T
	Scenario func(namespace string)
	Ignore   []string
	// Only names the one case to run, or is "" for all.
	Only string
	// NewName returns a name for a namespace.
	NewName func() string
}

// Run returns nil if every case has ended as an undisturbed run does. It stops once ctx has ended, but
// still cleans up.
func (j Job) Run(ctx context.Context) error {
	j.T.Helper()
	s, err := j.newSearch(ctx)
	if err != nil {
		return err
	}
	stopped := s.explore(ctx)
	restarted := j.leave(ctx)
	// A scenario that skips has ended only its own goroutine. After the first run, that is a finding like any other end.
	if t, can := j.T.(skipper); can && t.Skipped() && errors.Is(stopped, errUndisturbed) && len(s.undisturbed) == 1 && restarted == nil {
		t.SkipNow()
	}
	return s.conclude(cmp.Or(stopped, restarted))
}

// leave keeps the last run's memory from the rest of the test. It waits for its turn, like a run.
func (j Job) leave(ctx context.Context) error {
	detach, err := j.subject().Operator.Attach(ctx, nil)
	if err != nil {
		return errDeadline
	}
	defer detach()
	return j.restartAll(ctx)
}

func (j Job) subject() settle.Subject {
	subject := j.Cluster.Subject(j.Test)
	subject.Debugged = j.Only != ""
	return subject
}

var errNoManager = errors.New("no manager serves this test; run the operator with kcmtest.Manager")

func (j Job) newSearch(ctx context.Context) (*search, error) {
	if j.Scenario == nil {
		return nil, errors.New("the scenario is nil; give a function that creates the operator's objects in the namespace that it gets")
	}
	ignores, err := outcome.ParseIgnores(j.Ignore)
	if err != nil {
		return nil, err
	}
	if fault, _, _ := strings.Cut(j.Only, ":"); j.Only != "" && !slices.Contains(allFaults, Fault(fault)) {
		return nil, fmt.Errorf("KCM_INTERRUPT: %q is not a case; copy one from a failure, or unset the variable", j.Only)
	}
	subject := j.subject()
	if scenarioRun(subject.Operator) != nil {
		return nil, errors.New("it cannot be called from within a scenario")
	}
	if len(subject.Operator.Managers(j.Test)) == 0 {
		return nil, errNoManager
	}
	// This refuses a cluster that kcmenv did not start, and reports what the first restart would hide.
	if err := settleWithin(ctx, subject, settle.Subject.Settle); err != nil {
		return nil, fmt.Errorf("before the first run, %w", err)
	}
	nodes, err := subject.Client.CoreV1().Nodes().List(ctx, track.FromCache())
	if err != nil {
		return nil, fmt.Errorf("list the nodes: %w", err)
	}
	s := &search{Job: j, ignores: ignores, nodes: nodes.Items, began: time.Now(), told: time.Now()}
	return s, s.noteSecrets(ctx, corev1.NamespaceAll)
}

// A Wait is a way to settle, such as settle.Subject.Requeue.
type Wait func(settle.Subject, context.Context) error

func settleWithin(ctx context.Context, subject settle.Subject, wait Wait) error {
	if subject.Debugged {
		return wait(subject, ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, settle.Limit)
	defer cancel()
	return wait(subject, ctx)
}
