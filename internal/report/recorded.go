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

// addRecorded adds the entries that come from the deletion log.
func (w Window) addRecorded(r Report) {
	habits, actions := w.Record.Since(w.opened)
	covers := func(a deletions.Action) bool { return w.covers(home(a.Resource, a.Namespace, a.Name)) }
	explained := map[string]bool{}
	for _, habit := range habits {
		if covers(habit.About) {
			r.AddHabit(habit)
			explained[habit.About.Object()] = true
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
			r.Add(Deleted, action.String())
		case hint != "" && len(r[Missed]) == 0:
			r.Add(Missed, action.String()+"\n  If unexpected: "+hint)
		default:
			r.Add(Missed, action.String())
		}
	}
	// The suite's own tear-down runs before the report, and may already have deleted the
	// pods that were not ready.
	if len(pending) > 0 && !w.Nodes {
		r.Add(Unready, fmt.Sprintf("%s: was still Pending when it was deleted, because there is no scheduler and no kubelet, and nobody wrote its status",
			explain.NameGroup("Pod", kube.QualifiedName(pending[0].Namespace, pending[0].Name), len(pending))))
	}
}
