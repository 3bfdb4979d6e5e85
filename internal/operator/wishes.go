package operator

import (
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// An Expectation lets the errors that contain a text pass.
type Expectation struct {
	operator *Operator
	text     string
	reach    scope.Func
	met      atomic.Bool
}

// Expect returns an Expectation that holds within a test's reach, until End.
func (o *Operator) Expect(test scope.Test, text string) *Expectation {
	e := &Expectation{operator: o, text: text, reach: o.namespaces.ReachOf(test)}
	o.locked(func() { o.expectations = append(o.expectations, e) })
	// An error that has just happened may not happen again.
	for _, item := range o.Items(o.Managers(test), e.reach) {
		if item.Failure != nil {
			o.Excuse(item.Home(), item.Failure.Err.Error())
		}
	}
	return e
}

// End ends the Expectation, and reports whether there was such an error.
func (e *Expectation) End() (met bool) {
	o := e.operator
	o.locked(func() {
		o.expectations = slices.DeleteFunc(o.expectations, func(other *Expectation) bool { return other == e })
	})
	return e.met.Load()
}

// Excuse notes that an error has happened, for the tests that expect it. It reports whether any does.
func (o *Operator) Excuse(home, message string) (expected bool) {
	var expectations []*Expectation
	o.locked(func() { expectations = slices.Clone(o.expectations) })
	for _, e := range expectations {
		if strings.Contains(message, e.text) && e.reach(home) {
			e.met.Store(true)
			expected = true
		}
	}
	return expected
}

// A Refusal is one that a test has put in place.
type Refusal struct {
	faults.Refusal
	operator *Operator
	test     scope.Test
	reach    scope.Func

	used bool
	// met holds the records whose reconciles have been refused.
	met map[*record]bool
}

// Refuse makes the managers that serve a test, now or later, meet a refusal within the test's reach.
func (o *Operator) Refuse(test scope.Test, refusal faults.Refusal) *Refusal {
	r := &Refusal{Refusal: refusal, operator: o, test: test, reach: o.namespaces.ReachOf(test), met: map[*record]bool{}}
	o.locked(func() { o.refusals = append(o.refusals, r) })
	return r
}

// Used reports whether any request has been refused.
func (r *Refusal) Used() (used bool) {
	r.operator.locked(func() { used = r.used })
	return used
}

// Lift ends the Refusal, and queues the reconciles that met it. It may be called more than once.
func (r *Refusal) Lift() {
	o := r.operator
	var met []*record
	o.locked(func() {
		o.refusals = slices.DeleteFunc(o.refusals, func(other *Refusal) bool { return other == r })
		met = slices.Collect(maps.Keys(r.met))
		clear(r.met)
	})
	for _, refused := range met {
		refused.controller.Queue.Add(refused.request, nil)
	}
}

// LiftAll lifts a test's refusals.
func (o *Operator) LiftAll(test scope.Test, except ...*Refusal) {
	for _, r := range o.Refusals() {
		if r.test == test && !slices.Contains(except, r) {
			r.Lift()
		}
	}
}

// Refusals returns those that are in place.
func (o *Operator) Refusals() (refusals []*Refusal) {
	o.locked(func() { refusals = slices.Clone(o.refusals) })
	return refusals
}

// refusalOf returns the Refusal that a request meets, or nil.
func (m *Manager) refusalOf(request faults.Request, r *http.Request) *Refusal {
	if r.Context().Value(informerKey{}) != nil {
		return nil
	}
	for _, refusal := range m.operator.Refusals() {
		if !refusal.Matches(request, r) || !m.operator.namespaces.Serves(m.test, refusal.test) || !refusal.reach(requestsHome(request, r)) {
			continue
		}
		m.operator.locked(func() {
			refusal.used = true
			for _, caller := range m.callers(r.Context()) {
				caller.refused, refusal.met[caller] = true, true
			}
		})
		return refusal
	}
	return nil
}

// requestsHome returns the home of what a request is about. For a cluster-scoped object, that is
// the home of the reconcile that asks, so that a parallel test's reconciles are left alone.
func requestsHome(request faults.Request, r *http.Request) string {
	if caller, known := r.Context().Value(recordKey{}).(*record); known && request.Namespace == "" {
		return home(caller.request)
	}
	return scope.Home(request.Namespace, request.Name)
}
