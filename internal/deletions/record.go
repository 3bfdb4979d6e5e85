// Package deletions keeps the deletion log: what the controllers and kcmenv deleted, and why. It
// learns that from the audit log. It also explains the requests that fail as a result, and points out
// each [Habit] that a test has from plain envtest.
package deletions

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/polls"
	"github.com/kcmenv/envtest-kcm/internal/recent"
)

const (
	// These limit how many actions are logged. A wide cascade of deletions repeats one reason and a
	// deep one has many reasons, so there is a limit for each reason and an overall rate limit.
	logsPerReason = 100
	logBurst      = 1000
	logsPerSecond = 50

	// streakGap is the pause after which a reason's count starts again, as for a new cascade.
	streakGap = 5 * time.Second

	keptActions = 20000
	// summaryDelay is how long after the last action summarize logs the number of unlogged ones.
	summaryDelay = 500 * time.Millisecond
)

// A Record is the deletion log: the list of what the controllers and kcmenv did to complete
// deletions, and why. It writes each action to the logger, and keeps the latest ones
// for reports and for ExportLogs.
type Record struct {
	log    *audit.Log
	logger *logging.Logger
	polls  *polls.Tracker
	// budget limits the rate at which actions are logged. Advice has its own limit, because
	// it matters most for the actions that went unlogged.
	budget, adviceBudget *rate.Limiter

	// mu guards what follows. Each exported method takes it, and no request is made under it.
	mu       sync.Mutex
	listener func(Action)
	history  *history
	owners   owners
	// read holds each object's metadata as the garbage collector last saw it.
	read recent.Map[audit.Ref, audit.Meta]
	// removing holds the controllers' unfinished requests that may remove an object, by audit id.
	removing map[string]audit.Ref
	misses   []pendingMiss

	actions []*Action
	// removals holds, for each name, the action that removed the latest object of that name.
	removals recent.Map[audit.Ref, *Action]
	// collected holds, for each of an object's audit.Ref.Readers, the last objects that the garbage
	// collector took away, the latest first. One stays there even if a new object takes its name.
	collected recent.Map[audit.Ref, []*Action]
	// testBegan is when kcmtest last saw a test begin.
	testBegan time.Time
	forgotten int
	perReason recent.Map[string, streak]
	unlogged  int
	// incomplete says why some actions may be missing.
	incomplete error
}

// A streak is a series of actions with the same reason.
type streak struct {
	count int
	last  time.Time
}

// NewRecord returns a Record that observes log from now on.
func NewRecord(log *audit.Log, logger *logging.Logger) *Record {
	r := &Record{
		log: log, logger: logger, polls: polls.NewTracker(log), listener: func(Action) {},
		budget: rate.NewLimiter(logsPerSecond, logBurst), adviceBudget: rate.NewLimiter(logsPerSecond, logBurst),
		history: newHistory(), owners: newOwners(), removing: map[string]audit.Ref{},
	}
	log.Subscribe(r)
	return r
}

// Polls returns what follows the tests' reads.
func (r *Record) Polls() *polls.Tracker { return r.polls }

// Listen has listener called with each action that is logged, and again whenever more is known of
// it. The rules for an audit.Observer apply.
func (r *Record) Listen(listener func(Action)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.listener = listener
}

// AddUnlogged records one of kcmenv's own actions, if there is no audit log to bring it.
func (r *Record) AddUnlogged(action Action) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.log.Off() != nil {
		action.byKcmenv = true
		r.add(action)
	}
}

func (r *Record) add(action Action) { r.publish(r.keep(action)) }

// keep gives an action its place in the Record. Its reason may still change until it is published.
func (r *Record) keep(action Action) *Action {
	action.ID, action.at = r.forgotten+len(r.actions), time.Now()
	_, hadStatus := r.history.statusWritten.Get(action.Ref())
	action.NeverStarted = needsKubelet(action.Ref()) && action.Verb == Deleted && !hadStatus && !action.byKcmenv
	if len(r.actions) == 2*keptActions {
		r.actions = slices.Delete(r.actions, 0, keptActions)
		r.forgotten += keptActions
	}
	r.actions = append(r.actions, &action)
	r.index(&action)
	return &action
}

// index files an action under the requests that it may explain.
func (r *Record) index(action *Action) {
	// No test looks for an Event, and a namespace is gone because the test itself deleted it.
	if action.isEvent() || action.Verb == OwnerRemoved || action.Reason == NamespaceEmpty {
		return
	}
	// A claim is gone because it was deleted, and not because its protection then ended.
	if _, removed := r.removals.Get(action.Ref()); !removed || !action.routine {
		r.removals.Put(action.Ref(), action)
	}
	if action.Actor == collectorActor {
		for _, ref := range action.Ref().Readers() {
			earlier, _ := r.collected.Get(ref)
			r.collected.Put(ref, append([]*Action{action}, earlier[:min(len(earlier), keptSuspects)]...))
		}
	}
}

// noteChange brings the actions on an object up to date with a write or a delete of it.
func (r *Record) noteChange(e *audit.Event) {
	action, found := r.removals.Get(e.ObjectRef)
	if !found {
		return
	}
	// The log does not show what a write has changed. It may have been the object's last.
	action.lingers = false
	// The action no longer explains a NotFound if a new object has the name, or if the test has
	// taken over an object that lost its finalizer.
	if e.Creates() || action.Verb == FinalizerRemoved && e.Writes() && !e.ByControlPlane() {
		r.removals.Delete(e.ObjectRef)
	}
}

// publish logs an action, unless there have been too many.
func (r *Record) publish(action *Action) {
	if action.isEvent() || action.routine {
		return
	}
	r.listener(*action)

	before, _ := r.perReason.Get(action.Reason)
	count := before.count
	if action.at.Sub(before.last) > streakGap {
		count = 0
	}
	// Finalizer removals do not count towards a reason's limit, because unrelated objects
	// have reasons with the same text.
	if action.Verb != FinalizerRemoved {
		r.perReason.Put(action.Reason, streak{count: count + 1, last: action.at})
	}
	if count >= logsPerReason || !r.budget.Allow() {
		r.unlogged++
		return
	}
	r.logger.Info(action.Actor+": "+action.Verb, "object", action.Ref().String(), "reason", action.Reason)
}

// summarize logs how many actions went unlogged, once no more are arriving. If last is set,
// it does so at once.
func (r *Record) summarize(last bool) {
	if r.unlogged > 0 && (last || time.Since(r.actions[len(r.actions)-1].at) > summaryDelay) {
		r.logger.Info(fmt.Sprintf("%d more actions were not logged; %s", r.unlogged, cure.ExportLogs))
		r.unlogged = 0
	}
}

// Since returns the actions since a time, oldest first. It leaves out deleted Events, and the
// contents of a namespace that was deleted before that time. It includes an earlier action if a
// request has failed because of it since that time.
func (r *Record) Since(since time.Time) (actions []Action) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, action := range r.actions {
		if !action.isEvent() && (cmp.Or(action.asked, action.at).After(since) || action.Miss.At.After(since)) {
			actions = append(actions, *action)
		}
	}
	return actions
}

// Lines returns the kept actions, oldest first.
func (r *Record) Lines() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	var lines []string
	if r.incomplete != nil {
		lines = append(lines, fmt.Sprintf("(some actions are missing: %v)", r.incomplete))
	}
	if r.forgotten > 0 {
		lines = append(lines, fmt.Sprintf("(%d earlier actions are not kept)", r.forgotten))
	}
	for _, action := range r.actions {
		lines = append(lines, action.String())
	}
	return lines
}
