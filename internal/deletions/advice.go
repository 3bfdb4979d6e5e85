package deletions

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	keptHabits = 1000
	// One test that polls for a deleted object looks the same as a series of quick tests
	// that each ask for it. So the first few NotFounds are all explained, and after that
	// only one in each explanationPause.
	explanationsInARow = 3
	explanationPause   = 5 * time.Second
)

type habitKey struct {
	kind habitKind
	uid  types.UID
}

// tell logs a habit unless it has already been logged for this object, and reports whether
// the habit was new.
func (r *Record) tell(habit Habit) bool {
	key := habitKey{kind: habit.kind, uid: habit.About.uid}
	if _, told := r.told.get(key); told {
		return false
	}
	r.told.put(key, true)
	habit.at = time.Now()
	r.habits = append(r.habits[max(0, len(r.habits)-keptHabits):], habit)
	if r.listener != nil {
		r.listener.Habit(habit)
	}
	if r.adviceBudget.Allow() {
		r.logger.Info(habit.String(), "cure", habit.Cure)
	}
	return true
}

// explainNoKubelet logs why a request failed that only a real kubelet could answer. The API
// server's own error mentions only missing addresses.
func (r *Record) explainNoKubelet(ref audit.Ref) {
	if r.adviceBudget.Allow() {
		r.logger.Info("no container runs, so logs, exec and port-forward fail; put that call behind an interface that the test can replace",
			"object", "pods/"+ref.Subresource+" "+kube.QualifiedName(ref.Namespace, ref.Name))
	}
}

// BeginTest marks the start of a test. The next NotFound for each object is explained
// again, however often it was explained before.
func (r *Record) BeginTest() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.testBegan = time.Now()
}

// noteWrite forgets the action that removed an object, if a write shows that it would no
// longer explain a NotFound. That is so if a new object has the name, or if the object
// still exists after its finalizer was removed.
func (r *Record) noteWrite(ref audit.Ref, created bool) {
	if action, found := r.removals.get(ref); found && (created || action.Verb == FinalizerRemoved) {
		r.removals.delete(ref)
	}
}

// explain logs why a request found its object gone or changed, if a controller is the reason.
func (r *Record) explain(m miss) {
	action, found := r.removals.get(m.ref)
	if !found {
		return
	}
	byCollector, stripped := action.Actor == collectorActor, action.Verb == FinalizerRemoved
	told := false
	switch {
	case byCollector && stripped && (m.verb == "update" || m.verb == "patch"):
		told = r.tell(lateStrip(*action, m.notFound))
	case byCollector && !stripped && m.verb == "delete" && m.notFound:
		told = r.tell(lateDelete(*action))
	}
	if !m.notFound {
		return
	}
	_, action.ownerReplaced = r.history.successor(action.owner)
	if action.Missed.Before(r.testBegan) {
		action.explanations = 0
	}
	action.Missed = time.Now()
	if action.explanations >= explanationsInARow && time.Since(action.explained) < explanationPause {
		return
	}
	if action.explained, action.explanations = action.Missed, action.explanations+1; told || !r.adviceBudget.Allow() {
		return
	}
	did, details := "deleted this object", []string{"object", action.Object(), "reason", action.Reason}
	if stripped {
		did = "let this object go"
	}
	if hint := action.Hint(); hint != "" && m.verb != "delete" {
		details = append(details, "if unexpected", hint)
	}
	r.logger.Info(fmt.Sprintf("NotFound, because %s has %s", action.actorPhrase(), did), details...)
}

// Hint returns advice for a test that expected to find the object, or "". The advice does
// not claim that the test is wrong, because such a test looks the same as one that is
// waiting for the object to disappear or to come back.
func (a Action) Hint() string {
	switch {
	case a.Actor == collectorActor && a.Verb == FinalizerRemoved:
		return waitInstead + "; " + halfDeleted
	case a.invented:
		return "that UID was made up; give it an owner that the test has created"
	case a.ownerReplaced:
		return "a successor of the same name does not inherit the old owner's dependents; " + waitBeforeReuse
	case a.foreground:
		return halfDeleted
	default:
		return ""
	}
}

// HintAfterFailure is like Hint, but for a test that is known to have failed. It has advice
// for every action of the garbage collector.
func (a Action) HintAfterFailure() string {
	if a.Hint() == "" && a.Actor == collectorActor {
		return lateDelete(a).Cure
	}
	return a.Hint()
}

func (a Action) actorPhrase() string {
	if a.Actor == collectorActor || a.Actor == namespaceActor {
		return "the " + a.Actor
	}
	return a.Actor
}
