package report

import (
	"fmt"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/polls"
)

// lastMoment is how recent a failed request must be to count as a likely cause of the test's failure.
const lastMoment = 2 * time.Second

// actionEntry returns the entry for an action. symptom is how a test came to notice it, or "".
func actionEntry(action deletions.Action, symptom string, evidence Evidence) Entry {
	e := Entry{Topic: Deleted, Evidence: evidence, Text: action.String(), Cause: action.Cause()}
	switch {
	case action.Habit.Text != "":
		e.Topic, e.Text, e.Cure, e.Cause = Habits, action.Habit.Text, action.Habit.Cure, action.Habit.Cure
	case symptom != "":
		e.Topic, e.Text, e.Cure = Missed, action.Explain(symptom), action.Cure()
		e.Cause += fmt.Sprint(action.Miss.Verb, action.Resource)
	}
	return e
}

// neverStarted returns an entry for a pod or workload that has been deleted, and so is in no listing.
func (b *Builder) neverStarted(action deletions.Action) Report {
	if !action.NeverStarted || b.Nodes {
		return nil
	}
	return Report{{Topic: Unready, Cause: explain.NoKubelet, Text: fmt.Sprintf("%s: never started before it was deleted, because %s", action.Ref(), explain.NoKubelet)}}
}

// recorded returns the entries that come from the deletion log, newest first.
func (w Window) recorded(awaited []polls.Poll) (r Report) {
	var lastRead time.Time
	suspects := map[int]deletions.Suspect{}
	for _, p := range slices.Backward(awaited) {
		lastRead = p.Last
		for _, suspect := range w.Record.Suspects(p) {
			suspects[suspect.ID] = suspect
		}
	}
	for _, action := range slices.Backward(w.Record.Since(w.opened)) {
		if !w.covers(action.Ref().Home()) {
			continue
		}
		suspect, suspected := suspects[action.ID]
		missed := time.Since(action.Miss.At) < lastMoment && action.Miss.At.After(w.opened)
		switch {
		case suspect.Fresh:
			r = append(r, actionEntry(action, suspect.Symptom, Hurt))
		case missed && !action.Miss.At.Before(lastRead):
			r = append(r, actionEntry(action, action.Miss.String(), Hurt))
		case suspected:
			r = append(r, actionEntry(action, suspect.Symptom, Nearby))
		case missed:
			r = append(r, actionEntry(action, action.Miss.String(), NoEvidence))
		default:
			r = append(r, actionEntry(action, "", NoEvidence))
		}
		r = append(r, w.neverStarted(action)...)
	}
	return r
}
