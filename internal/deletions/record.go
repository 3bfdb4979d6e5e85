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
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// These are the values of Action.Verb.
const (
	Deleted          = "deleted"
	FinalizerRemoved = "finalizer removed"
	OwnerRemoved     = "owner reference removed"
)

// NamespaceEmpty is the reason for finalizing a namespace.
const NamespaceEmpty = `"kubernetes": the namespace is empty`

// NamespaceDeleted returns the reason for deleting a namespace's contents.
func NamespaceDeleted(namespace string) string {
	return fmt.Sprintf("namespace %s is being deleted", namespace)
}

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

// An Action is something that was done to an object to complete a deletion.
type Action struct {
	Actor, Verb     string
	Resource        schema.GroupResource
	Namespace, Name string
	Reason          string

	// WasPending is set for a pod whose status nobody had written.
	WasPending bool
	// Missed is when a request last got NotFound for the object, if one did.
	Missed time.Time

	at  time.Time
	uid types.UID
	// asked is when the object's namespace was deleted, if that is the reason for the action.
	asked time.Time
	// owner is the deletion of the object's owner, if that is the reason for the action.
	owner deletion
	// foreground is set if the owner is in foreground deletion, and invented if it never existed.
	// ownerReplaced is set if a new object had the owner's name when a request last got NotFound.
	foreground, invented, ownerReplaced bool
	// byKcmenv is set for kcmenv's own work.
	byKcmenv bool
	// routine is set for the work of controllers other than the garbage collector and the
	// namespace controller.
	routine bool
	// explained is when a NotFound for the object was last explained, and explanations
	// counts those explained in the current test.
	explained    time.Time
	explanations int
}

func (a Action) ref() audit.Ref {
	return audit.Ref{APIGroup: a.Resource.Group, Resource: a.Resource.Resource, Namespace: a.Namespace, Name: a.Name}
}

func (a Action) isEvent() bool { return a.ref().Is("events") || a.ref().Is("events.events.k8s.io") }

// Object returns a name such as "configmaps shop/cart".
func (a Action) Object() string {
	return a.Resource.String() + " " + kube.QualifiedName(a.Namespace, a.Name)
}

func (a Action) String() string {
	return fmt.Sprintf("%s %s: %s: %s: %s", a.at.Format("15:04:05.000"), a.Actor, a.Object(), a.Verb, a.Reason)
}

// A Listener is told of each action and habit that a report would show.
type Listener interface {
	Action(Action)
	Habit(Habit)
}

// A Record is the deletion log: the list of what the controllers and kcmenv did to complete
// deletions, and why. It writes each action to the logger, and keeps the latest actions and
// habits for reports and for ExportLogs.
type Record struct {
	log      *audit.Log
	logger   *logging.Logger
	listener Listener
	// budget limits the rate at which actions are logged. Advice has its own limit, because
	// it matters most for the actions that went unlogged.
	budget, adviceBudget *rate.Limiter

	// mu guards what follows. Each exported method takes it, and no request is made under it.
	mu      sync.Mutex
	history *history
	owners  owners
	// read holds each object's metadata as the garbage collector last saw it.
	read recent[audit.Ref, audit.Meta]
	// removing holds the controllers' unfinished requests that may remove an object, by audit id.
	removing map[string]audit.Ref
	misses   []miss

	actions []*Action
	// removals holds, for each name, the action that removed the latest object of that name.
	removals recent[audit.Ref, *Action]
	habits   []Habit
	// testBegan is when kcmtest last saw a test begin.
	testBegan time.Time
	told      recent[habitKey, bool]
	forgotten int
	perReason recent[string, streak]
	unlogged  int
	// incomplete says why some actions may be missing.
	incomplete error
}

// A streak is a series of actions with the same reason.
type streak struct {
	count int
	last  time.Time
}

// NewRecord returns a Record that observes log from now on. listener may be nil.
func NewRecord(log *audit.Log, logger *logging.Logger, listener Listener) *Record {
	r := &Record{
		log: log, logger: logger, listener: listener,
		budget: rate.NewLimiter(logsPerSecond, logBurst), adviceBudget: rate.NewLimiter(logsPerSecond, logBurst),
		history: newHistory(), owners: newOwners(), removing: map[string]audit.Ref{},
	}
	log.Subscribe(r)
	return r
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
	action.at = time.Now()
	_, hadStatus := r.history.statusWritten.get(action.ref())
	action.WasPending = action.ref().Is("pods") && action.Verb == Deleted && !hadStatus && !action.byKcmenv
	if len(r.actions) == 2*keptActions {
		r.actions = slices.Delete(r.actions, 0, keptActions)
		r.forgotten += keptActions
	}
	r.actions = append(r.actions, &action)
	// removals is for explaining a NotFound. None is needed for an Event, which no test
	// looks for, or for a namespace, which the test itself deleted.
	if !action.isEvent() && action.Verb != OwnerRemoved && action.Reason != NamespaceEmpty {
		r.removals.put(action.ref(), &action)
	}
	return &action
}

// publish logs an action, unless there have been too many.
func (r *Record) publish(action *Action) {
	if action.isEvent() || action.routine {
		return
	}
	if r.listener != nil {
		r.listener.Action(*action)
	}

	before, _ := r.perReason.get(action.Reason)
	count := before.count
	if action.at.Sub(before.last) > streakGap {
		count = 0
	}
	// Finalizer removals do not count towards a reason's limit, because unrelated objects
	// have reasons with the same text.
	if action.Verb != FinalizerRemoved {
		r.perReason.put(action.Reason, streak{count: count + 1, last: action.at})
	}
	if count >= logsPerReason || !r.budget.Allow() {
		r.unlogged++
		return
	}
	r.logger.Info(action.Actor+": "+action.Verb, "object", action.Object(), "reason", action.Reason)
}

// summarize logs how many actions went unlogged, once no more are arriving. If last is set,
// it does so at once.
func (r *Record) summarize(last bool) {
	if r.unlogged > 0 && (last || time.Since(r.actions[len(r.actions)-1].at) > summaryDelay) {
		r.logger.Info(fmt.Sprintf("%d more actions were not logged; %s", r.unlogged, cure.ExportLogs))
		r.unlogged = 0
	}
}

// Since returns the habits and the actions since a time, oldest first. It leaves out
// deleted Events, and the contents of a namespace that was deleted before that time. It
// includes an earlier action if a request has got NotFound for its object since that time.
func (r *Record) Since(since time.Time) (habits []Habit, actions []Action) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, action := range r.actions {
		if !action.isEvent() && (cmp.Or(action.asked, action.at).After(since) || action.Missed.After(since)) {
			actions = append(actions, *action)
		}
	}
	return slices.DeleteFunc(slices.Clone(r.habits), func(h Habit) bool { return h.at.Before(since) }), actions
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
