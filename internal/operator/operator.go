// Package operator watches the operator under test: the queues, informers, requests, errors and timers
// of its managers. Package managers connects each manager to it, and package settle draws conclusions.
package operator

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// keptManagers is how many stopped managers are remembered. A test's report may come after its
// manager has stopped.
const keptManagers = 32

// An Operator is all the managers that tests run on one cluster.
type Operator struct {
	log        *audit.Log
	denials    *rbac.Denials
	namespaces *scope.Namespaces
	// tapTurn is full while there is a Tap.
	tapTurn chan struct{}

	// mu guards the fields below, and those of all that belongs to the Operator. The audit log takes
	// it too, so it must not be held while the log or a scope is used.
	mu               sync.Mutex
	running, stopped []*Manager
	refusals         []*Refusal
	expectations     []*Expectation
	tap              Tap
	strangers        map[*stranger]bool
	trails           map[audit.Ref]*Trail
	trailsTidied     time.Time
	writing          map[chan struct{}]bool
	// childChanged holds the children of all records, and when each was last changed.
	childChanged map[audit.Ref]time.Time
	// flushed is when Aftermath last found nothing.
	flushed time.Time
}

// New returns an Operator with no managers yet.
func New(log *audit.Log, denials *rbac.Denials, namespaces *scope.Namespaces) *Operator {
	o := &Operator{
		log: log, denials: denials, namespaces: namespaces, tapTurn: make(chan struct{}, 1),
		writing:   map[chan struct{}]bool{},
		strangers: map[*stranger]bool{}, trails: map[audit.Ref]*Trail{}, childChanged: map[audit.Ref]time.Time{},
	}
	log.Subscribe(o)
	return o
}

func (o *Operator) locked(do func()) {
	o.mu.Lock()
	defer o.mu.Unlock()
	do()
}

// A Manager is one controller-runtime manager, from before it is made until it has stopped.
type Manager struct {
	// Restart replaces the manager with a new one.
	Restart func() error

	operator *Operator
	test     scope.Test
	serves   scope.Func
	held     atomic.Pointer[hold]

	ready, stopping, crashed bool
	// trouble is why the manager does not work, and blind why some part of it cannot be watched.
	trouble, blind error
	missing        error
	// slowest is the longest that a reconcile has taken.
	slowest     time.Duration
	controllers []*Controller
	informers   []*informer
	reconciling map[*record]bool
	denied      map[deniedRequest]*denied
}

// NewManager returns a Manager that counts as starting until SetReady.
func (o *Operator) NewManager(test scope.Test, restart func() error) *Manager {
	o.namespaces.Operates(test)
	m := &Manager{
		Restart: restart, operator: o, test: test, serves: o.namespaces.ReachOf(test),
		reconciling: map[*record]bool{}, denied: map[deniedRequest]*denied{},
	}
	o.locked(func() { o.running = append(o.running, m) })
	return m
}

// SetReady notes that the manager has started its controllers.
func (m *Manager) SetReady() { m.operator.locked(func() { m.ready = true }) }

// SetTrouble notes why the manager does not work.
func (m *Manager) SetTrouble(err error) { m.operator.locked(func() { m.trouble = err }) }

// SetMissing notes why the manager's cache cannot have some kind, which may keep a controller from starting.
func (m *Manager) SetMissing(err error) { m.operator.locked(func() { m.missing = err }) }

// SetBlind notes why some part of the manager cannot be watched. The first reason counts.
func (m *Manager) SetBlind(err error) { m.operator.locked(func() { m.blind = cmp.Or(m.blind, err) }) }

// Slowest returns the longest that one of the manager's reconciles has taken.
func (m *Manager) Slowest() (took time.Duration) {
	m.operator.locked(func() { took = m.slowest })
	return took
}

// Stop notes that the manager is about to be stopped. The errors that this causes are not recorded.
func (m *Manager) Stop() {
	m.Hold(nil)
	o := m.operator
	o.mu.Lock()
	defer o.mu.Unlock()
	if m.stopping {
		return
	}
	m.stopping, m.informers = true, nil
	o.running = slices.DeleteFunc(o.running, func(other *Manager) bool { return other == m })
	o.stopped = append(o.stopped[max(0, len(o.stopped)-keptManagers):], m)
}

// Managers returns the running managers that serve a test.
func (o *Operator) Managers(test scope.Test) (managers []*Manager) {
	o.locked(func() { managers = slices.Clone(o.running) })
	return slices.DeleteFunc(managers, func(m *Manager) bool { return !o.namespaces.Serves(m.test, test) })
}

// Forget drops what is known of a namespace that has been cleaned up.
func (o *Operator) Forget(namespace string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, m := range slices.Concat(o.running, o.stopped) {
		for _, c := range m.controllers {
			maps.DeleteFunc(c.records, func(request reconcile.Request, _ *record) bool { return request.Namespace == namespace })
		}
	}
	maps.DeleteFunc(o.childChanged, func(ref audit.Ref, _ time.Time) bool { return ref.Namespace == namespace })
}
