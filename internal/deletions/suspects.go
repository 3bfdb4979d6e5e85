package deletions

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/polls"
)

const (
	// aftermath is how long after the garbage collector's action a poll may begin, and count as following it.
	aftermath = 5 * time.Second
	// keptSuspects is how many of the garbage collector's actions on a kind in a namespace are kept, besides the latest.
	keptSuspects = 32
)

// A Suspect is an action of the garbage collector's that took away something that a poll would have read.
type Suspect struct {
	Action
	// Symptom says what the poll has seen.
	Symptom string
	// Fresh is set if the poll followed the action closely, and the test has created nothing in between.
	Fresh bool
}

// Suspects returns the actions that may be why a poll gets nowhere, the latest first.
func (r *Record) Suspects(p polls.Poll) (suspects []Suspect) {
	r.mu.Lock()
	defer r.mu.Unlock()
	// One read by name has either found a successor, or is a Miss.
	if p.Name != "" && !p.Stalled() {
		return nil
	}
	for _, action := range r.takenFrom(p) {
		suspects = append(suspects, Suspect{Action: *action, Symptom: symptom(p), Fresh: r.fresh(action, p)})
	}
	return suspects
}

func (r *Record) takenFrom(p polls.Poll) []*Action {
	actions, _ := r.collected.Get(p.Ref)
	selector := p.Selects()
	return slices.DeleteFunc(slices.Clone(actions), func(a *Action) bool { return a.lingers || !selector.Matches(a.labels) })
}

func (r *Record) fresh(action *Action, p polls.Poll) bool {
	created, _ := r.history.testCreated.Get(action.Namespace)
	return p.Began.Sub(action.at) < aftermath && created.Before(cmp.Or(action.trigger.at, action.at))
}

func symptom(p polls.Poll) string {
	if p.Stalled() {
		return fmt.Sprintf("a poll of %s may be waiting in vain", p.Ref)
	}
	return fmt.Sprintf("a list of %s lacked it", p.Ref)
}

// explainPoll logs why a poll has stalled, if it may be waiting for something that the garbage collector
// took away. Whether the test is going to fail is not known, so the more the poll looks like that of a
// passing test, the longer it must have stalled.
func (r *Record) explainPoll(p polls.Poll) {
	actions := r.notice(p)
	if len(actions) == 0 || !p.Stalled() {
		return
	}
	action := actions[0]
	fresh, patience := r.fresh(action, p), polls.LongTime
	if !fresh && (p.Goroutine == "" || p.Goroutine != action.trigger.goroutine) {
		return // It is most likely the next test's.
	}
	if fresh && action.advised.noticedBy == p.Wait {
		patience = polls.StallTime
	}
	if min(p.Last.Sub(action.at), p.Last.Sub(p.Began)) < patience || action.advised.poll.Equal(p.Began) {
		return
	}
	action.advised.poll = p.Began
	if !r.checkReuse(action) {
		r.advise(action.Explain(symptom(p)), "if unexpected", action.Cure())
	}
}

// notice returns what has been taken from a poll, and notes if its wait is the first to see that. With
// any later wait, such as a Consistently after an Eventually, the test has seen the outcome and gone on.
func (r *Record) notice(p polls.Poll) []*Action {
	actions := r.takenFrom(p)
	for _, action := range actions {
		if !action.advised.noticed {
			action.advised.noticed, action.advised.noticedBy = true, p.Wait
		}
	}
	return actions
}

// noteEarlyReads is for the reads that saw what a request of the garbage collector's did before that was logged.
func (r *Record) noteEarlyReads(e *audit.Event) {
	for _, ref := range e.ObjectRef.Readers() {
		if p := r.polls.Of(ref); p.Last.After(e.RequestReceivedTimestamp) {
			r.notice(p)
		}
	}
}
