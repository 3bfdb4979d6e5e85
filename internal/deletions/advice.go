package deletions

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// One test that polls for a deleted object looks the same as a series of quick tests
	// that each ask for it. So the first few NotFounds are all explained, and after that
	// only one in each explanationPause.
	explanationsInARow = 3
	explanationPause   = 5 * time.Second
)

// advised is what has been logged about an action, so that it is not repeated.
type advised struct {
	// notFound is when a NotFound was last explained, and notFounds counts those in the current test.
	notFound  time.Time
	notFounds int
	write     bool
	// poll is when the last poll that was explained began.
	poll time.Time
	// noticedBy is the wait that first read the object's place after the action, if noticed is set.
	noticedBy string
	noticed   bool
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
	heir, reused := r.history.successor(action.owner)
	// Without a mark, only a search shows that the successor is not one of the operator's own objects.
	action.ownerReplaced = reused && (heir.marked || action.heirUnowned)
	if !action.ownerReplaced || heir.at.After(action.at) || action.Habit != (Habit{}) {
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
		earlier, _ := r.collected.Get(m.ref)
		if i := slices.IndexFunc(earlier, func(a *Action) bool { return a.uid != "" && strings.Contains(m.message, string(a.uid)) }); i >= 0 {
			action, found = earlier[i], true
		}
	}
	if !found || !m.NotFound && action.Actor != collectorActor {
		return
	}
	if action.Miss.At.Before(r.testBegan) {
		action.advised.notFounds = 0
	}
	repeated := action.Miss.Verb == m.Verb
	action.Miss = m.Miss
	if !repeated {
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
