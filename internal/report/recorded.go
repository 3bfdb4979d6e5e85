package report

import (
	"fmt"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// lastMoment is how recent a NotFound must be to count as a likely cause of the test's failure.
const lastMoment = 2 * time.Second

// recorded holds the report's entries that come from the deletion log, by section.
type recorded struct{ habits, races, missed, pending, deleted []string }

func (w Window) recorded() (r recorded) {
	covers := func(a deletions.Action) bool { return w.covers(home(a.Resource, a.Namespace, a.Name)) }
	habits, actions := w.Record.Since(w.opened)
	explained, cured := map[string]bool{}, map[string]bool{}
	for _, habit := range habits {
		if !covers(habit.About) {
			continue
		}
		entry := habit.String()
		// Several objects often show the same habit, so give each cure only once.
		if !cured[habit.Cure] {
			entry += "\n  Cure: " + habit.Cure
		}
		if explained[habit.About.Object()], cured[habit.Cure] = true, true; habit.OftenHarmless {
			r.races = append(r.races, entry)
		} else {
			r.habits = append(r.habits, entry)
		}
	}
	var pending []deletions.Action
	for _, action := range slices.Backward(actions) {
		if covers(action) && action.WasPending {
			pending = append(pending, action)
		}
		switch hint := action.HintAfterFailure(); {
		case !covers(action) || explained[action.Object()]:
		case time.Since(action.Missed) > lastMoment || action.Missed.Before(w.opened):
			r.deleted = append(r.deleted, action.String())
		case hint != "" && len(r.missed) == 0:
			r.missed = append(r.missed, action.String()+"\n  If unexpected: "+hint)
		default:
			r.missed = append(r.missed, action.String())
		}
	}
	// The suite's own tear-down runs before the report, and may already have deleted the
	// pods that were not ready.
	if len(pending) > 0 && !w.Nodes {
		r.pending = []string{fmt.Sprintf("%s: was still Pending when it was deleted, because there is no scheduler and no kubelet, and nobody wrote its status",
			explain.NameGroup("Pod", kube.QualifiedName(pending[0].Namespace, pending[0].Name), len(pending)))}
	}
	return r
}
