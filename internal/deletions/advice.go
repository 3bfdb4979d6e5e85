package deletions

import (
	"fmt"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/polls"
)

const (
	// One test that polls for a deleted object looks the same as a series of quick tests
	// that each ask for it. So the first few NotFounds are all explained, and after that
	// only one in each explanationPause.
	explanationsInARow = 3
	explanationPause   = 5 * time.Second
	// aftermath is how long after the garbage collector's action a poll may begin, and still be put down to it.
	aftermath = 5 * time.Second
)

// advised is what has been logged about an action, so that it is not repeated.
type advised struct {
	// notFound is when a NotFound was last explained, and notFounds counts those in the current test.
	notFound  time.Time
	notFounds int
	write     bool
	// poll is when the last poll that was explained began.
	poll time.Time
}

func (r *Record) advise(message string, details ...string) {
	if r.adviceBudget.Allow() {
		r.logger.Info(message, details...)
	}
}

// explainNoKubelet logs why a request failed that only a real kubelet could answer. The API
// server's own error mentions only missing addresses.
func (r *Record) explainNoKubelet(ref audit.Ref) {
	r.advise("no container runs, so logs, exec and port-forward fail; put that call behind an interface that the test can replace",
		"object", "pods/"+ref.Subresource+" "+kube.QualifiedName(ref.Namespace, ref.Name))
}

// BeginTest marks the start of a test. The next NotFound for each object is explained
// again, however often it was explained before.
func (r *Record) BeginTest() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.testBegan = time.Now()
}

// checkReuse is called when a test comes for an object that the garbage collector has deleted. Reusing an
// owner's name is a habit only then, since it does no harm otherwise. checkReuse reports whether it has found one.
func (r *Record) checkReuse(action *Action) bool {
	reusedAt, reused := r.history.successor(action.owner)
	action.ownerReplaced = reused
	if !reused || reusedAt.After(action.at) || action.Habit != (Habit{}) {
		return false
	}
	action.Habit = reusedName(action)
	r.tell(action)
	return true
}

func (r *Record) tell(action *Action) {
	r.listener(*action)
	r.advise(action.Habit.Text, "cure", action.Habit.Cure)
}

// explainMiss logs why a request found its object gone or changed, if a controller is the reason.
func (r *Record) explainMiss(m pendingMiss) {
	action, found := r.removals.Get(m.ref)
	if !found {
		// A new object may have the name. The API server then refuses a write that has the old one's UID.
		action, found = r.collected.Get(m.ref)
		found = found && action.uid != "" && strings.Contains(m.message, string(action.uid))
	}
	if !found || !m.NotFound && action.Actor != collectorActor {
		return
	}
	if action.Miss.At.Before(r.testBegan) {
		action.Miss, action.advised.notFounds = Miss{}, 0
	}
	before := action.Miss
	// A failed write says more than the reads that follow it.
	if m.IsWrite() || !before.IsWrite() {
		action.Miss = m.Miss
	}
	action.Miss.At = m.At
	if action.Miss.Verb != before.Verb {
		r.listener(*action)
	}
	switch {
	case r.checkReuse(action):
	case m.IsWrite() && action.Actor == collectorActor && !action.advised.write:
		action.advised.write = true
		r.advise(action.Explain(m.String()), "cure", action.Cure())
	case m.NotFound:
		r.explainNotFound(action, m.Miss)
	}
}

func (r *Record) explainNotFound(action *Action, m Miss) {
	if action.advised.notFounds >= explanationsInARow && m.At.Sub(action.advised.notFound) < explanationPause {
		return
	}
	action.advised.notFound = m.At
	action.advised.notFounds++
	did := "deleted this object"
	if action.Verb == FinalizerRemoved {
		did = "let this object go"
	}
	details := []string{"object", action.Ref().String()}
	if action.Reason != "" {
		details = append(details, "reason", action.Reason)
	}
	// A test that is at fault looks the same as one that is waiting for the object to go.
	if action.surprising() && !m.IsWrite() {
		details = append(details, "if unexpected", action.Cure())
	}
	r.advise(fmt.Sprintf("NotFound, because %s has %s", action.actorPhrase(), did), details...)
}

// explainPoll logs why a poll has stalled, if it may be waiting for something that the garbage collector took away.
func (r *Record) explainPoll(p polls.Poll) {
	if !p.Stalled() {
		return
	}
	action, found := r.behind(p)
	if !found || p.Last.Sub(action.at) < polls.StallTime || action.advised.poll.Equal(p.Began) {
		return
	}
	action.advised.poll = p.Began
	if !r.checkReuse(action) {
		r.advise(action.Explain(Symptom(p)), "if unexpected", action.Cure())
	}
}

// Symptom says what a poll, or a single list, has seen of an object that the garbage collector took away.
func Symptom(p polls.Poll) string {
	if p.Stalled() {
		return fmt.Sprintf("a poll of %s waits in vain", p.Ref)
	}
	return fmt.Sprintf("a list of %s lacked it", p.Ref)
}

// Behind returns the garbage collector's last action on what a poll reads, if that may be why it gets nowhere.
func (r *Record) Behind(p polls.Poll) (Action, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if action, found := r.behind(p); found {
		return *action, true
	}
	return Action{}, false
}

func (r *Record) behind(p polls.Poll) (*Action, bool) {
	// One read by name has either found a successor, or is a Miss.
	if p.Name != "" && !p.Stalled() {
		return nil, false
	}
	action, found := r.collected.Get(p.Ref)
	if !found || action.lingers || p.Began.Sub(action.at) > aftermath {
		return nil, false
	}
	// Where the operator's requests are not marked, its own work would look like a new test.
	startedOver, _ := r.history.startedOver.Get(action.Namespace)
	return action, !r.marking.Load() || startedOver.Before(action.at)
}
