package audit

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// What an Action did.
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
	// A wide cascade repeats one reason, and a deep one has many, so both are bounded.
	logsPerReason = 100
	logBurst      = 1000
	logsPerSecond = 50

	// streakGap is the pause after which a reason counts as a new cascade's.
	streakGap = 5 * time.Second

	keptActions = 20000
	// summaryDelay is the quiet spell after which unlogged actions are counted in the log.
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
	// asked is when the deletion of its namespace was asked for, if that is the reason.
	asked time.Time
	// owner is the deletion of its owner, if that is the reason.
	owner deletion
	// The owner is waiting for it, or never existed, or has a successor by the time of a miss.
	foreground, invented, ownerReplaced bool
	// routine is set for the work of any other controller.
	routine bool
	// explained is when a miss was last explained, and explanations is how many have been in a row.
	explained    time.Time
	explanations int
}

func (a Action) ref() objectRef {
	return objectRef{APIGroup: a.Resource.Group, Resource: a.Resource.Resource, Namespace: a.Namespace, Name: a.Name}
}

func (a Action) isEvent() bool { return a.Resource.Resource == "events" }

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

// A Record logs actions, and keeps the latest.
type Record struct {
	// Listener may be set before the Record is used.
	Listener Listener

	logger *logging.Logger
	// Advice has its own budget, because it matters most for the actions that went unlogged.
	budget, adviceBudget *rate.Limiter

	mu      sync.Mutex
	actions []*Action
	// removals holds what made each name's latest object go.
	removals recent[objectRef, *Action]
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

// A streak is a run of actions with one reason.
type streak struct {
	count int
	last  time.Time
}

// NewRecord returns an empty Record.
func NewRecord(logger *logging.Logger) *Record {
	return &Record{logger: logger, budget: rate.NewLimiter(logsPerSecond, logBurst), adviceBudget: rate.NewLimiter(logsPerSecond, logBurst)}
}

// Add records an action, and logs it unless there have been too many.
func (r *Record) Add(action Action) {
	r.mu.Lock()
	defer r.mu.Unlock()
	action.at = time.Now()
	if len(r.actions) == 2*keptActions {
		r.actions = slices.Delete(r.actions, 0, keptActions)
		r.forgotten += keptActions
	}
	r.actions = append(r.actions, &action)
	// Nobody misses an Event, and a namespace goes because the test has deleted it.
	if action.isEvent() {
		return
	} else if action.Verb != OwnerRemoved && action.Reason != NamespaceEmpty {
		r.removals.put(action.ref(), &action)
	}
	if action.routine {
		return
	} else if r.Listener != nil {
		r.Listener.Action(action)
	}

	before, _ := r.perReason.get(action.Reason)
	count := before.count
	if action.at.Sub(before.last) > streakGap {
		count = 0
	}
	// Finalizers of unrelated objects go for reasons that read the same.
	if action.Verb != FinalizerRemoved {
		r.perReason.put(action.Reason, streak{count: count + 1, last: action.at})
	}
	if count >= logsPerReason || !r.budget.Allow() {
		r.unlogged++
		return
	}
	r.logger.Info(action.Actor+": "+action.Verb, "object", action.Object(), "reason", action.Reason)
}

func (r *Record) markIncomplete(reason error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.incomplete = reason
	r.logger.Warn(reason, "some of the controllers' actions and RBAC's denials go unrecorded")
}

// Summarize logs how many actions went unlogged, once they have stopped coming
// or if this is the last chance.
func (r *Record) Summarize(last bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unlogged > 0 && (last || time.Since(r.actions[len(r.actions)-1].at) > summaryDelay) {
		r.logger.Info(fmt.Sprintf("%d more actions were not logged; %s", r.unlogged, cure.ExportLogs))
		r.unlogged = 0
	}
}

// Since returns the habits and the actions since a time, oldest first. It leaves out
// deleted Events, and the contents of a namespace that was deleted earlier. It includes
// any action whose object a request has missed since.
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
