package report

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	// lastMoment is how soon before the report a NotFound is likely to be what failed the test.
	lastMoment = 2 * time.Second
	// stuckLines is where an explanation takes up no further object.
	stuckLines = 6
)

// sections returns what the report could say, with the likeliest cause of a failure first.
func (w Window) sections(ctx context.Context) []section {
	// This comes first, because it gives the record time to catch up.
	changed, unreadable := w.changedObjects(ctx)
	stuck := w.ExplainAll(ctx, kube.Filter(changed, kube.Object.Terminating), stuckLines)
	unready := w.Unready(ctx, changed)
	w.syncRecord()
	habits, missed, deleted := w.recorded()
	return []section{
		{title: "What broke in the cluster", entries: append(w.failures(len(unreadable) > 0), unreadable...)},
		{title: "Habits that a real garbage collector breaks", entries: habits},
		{title: "What RBAC refused", entries: w.denials(ctx, stuck)},
		{title: "Why requests got NotFound", entries: missed},
		{title: "What is stuck", entries: stuck, whole: true},
		{title: "What is not ready", entries: unready},
		{title: "Warning Events", entries: w.warnings(ctx)},
		{title: "What the controllers deleted", entries: deleted},
		{title: "Errors in the processes' logs", entries: w.loggedErrors(changed)},
	}
}

// changedObjects returns what has been written in the window, and what could not be read.
func (w Window) changedObjects(ctx context.Context) (changed []kube.Object, unreadable []string) {
	for _, namespace := range w.scopes() {
		api, err := w.Client.Discover(ctx)
		if err != nil {
			return nil, []string{"the cluster cannot be read: " + printable.Line(err.Error())}
		}
		listing := w.Client.List(ctx, api.Kinds, namespace)
		for _, failed := range listing.Failed {
			if !kube.Refused(failed.Err) {
				unreadable = append(unreadable, failed.Error())
			}
		}
		changed = append(changed, kube.Filter(listing.Objects, func(o kube.Object) bool {
			return w.covers(home(o.Kind.Resource, o.Namespace, o.Name)) && versionOf(o.ResourceVersion) > w.version
		})...)
	}
	return changed, unreadable
}

// failures goes back before the window if a death back then may still matter.
func (w Window) failures(unreadable bool) (entries []string) {
	since := w.opened
	if unreadable || slices.ContainsFunc(controllers.Presets()[0].Controllers, func(name string) bool { return w.Status(name).State == controllers.Dead }) {
		since = time.Time{}
	}
	for _, failure := range w.Logger.ErrorsSince(since) {
		entries = append(entries, process.Redact(failure.Error()))
	}
	return entries
}

func (w Window) recorded() (habits, missed, deleted []string) {
	coversAction := func(a audit.Action) bool { return w.covers(home(a.Resource.Resource, a.Namespace, a.Name)) }
	found, actions := w.Record.Since(w.opened)
	found = slices.DeleteFunc(found, func(h audit.Habit) bool { return !coversAction(h.About) })
	explained := map[string]bool{}
	for i, habit := range found {
		explained[habit.About.Object()] = true
		// Several objects often meet with one habit, whose cure is given once.
		if slices.ContainsFunc(found[:i], func(earlier audit.Habit) bool { return earlier.Cure == habit.Cure }) {
			habits = append(habits, habit.String())
		} else {
			habits = append(habits, fmt.Sprintf("%s\n  Cure: %s", habit, habit.Cure))
		}
	}
	for _, action := range slices.Backward(actions) {
		switch {
		case !coversAction(action) || explained[action.Object()]:
		case time.Since(action.Missed) < lastMoment && action.Missed.After(w.opened):
			if missed = append(missed, action.String()); len(missed) == 1 && action.Hint() != "" {
				missed[0] += "\n  If unexpected: " + action.Hint()
			}
		default:
			deleted = append(deleted, action.String())
		}
	}
	return habits, missed, deleted
}

// denials leaves out those that the explanation of a stuck object gives. One that has
// no namespace is every test's business, because it keeps an operator's cache from filling.
func (w Window) denials(ctx context.Context, stuck []string) (entries []string) {
	if w.Audit == nil {
		return nil
	}
	lost := w.Audit.Check(ctx, w.Client)
	for _, denial := range w.Audit.DenialsSince(w.opened) {
		if (denial.Namespace == "" || w.covers(denial.Namespace)) && !strings.Contains(strings.Join(stuck, "\n"), denial.String()) {
			entries = append(entries, denial.String())
		}
	}
	if lost != nil {
		entries = append(entries, "some denials and deletions cannot be observed: "+lost.Error())
	}
	return entries
}

func (w Window) warnings(ctx context.Context) (entries []string) {
	for _, namespace := range w.scopes() {
		events, err := w.Client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=" + corev1.EventTypeWarning})
		if err != nil {
			continue // changedObjects has reported it.
		}
		slices.SortFunc(events.Items, func(a, b corev1.Event) int {
			return cmp.Compare(versionOf(b.ResourceVersion), versionOf(a.ResourceVersion))
		})
		for _, event := range events.Items {
			if about := event.InvolvedObject; w.covers(event.Namespace) && versionOf(event.ResourceVersion) > w.version {
				entries = append(entries, printable.Line(fmt.Sprintf("%s %s: %s: %s", about.Kind, kube.QualifiedName(about.Namespace, about.Name), event.Reason, event.Message)))
			}
		}
	}
	return entries
}

// loggedErrors returns the errors that name something that the test has written.
func (w Window) loggedErrors(changed []kube.Object) (entries []string) {
	var names []string
	for _, o := range changed {
		if o.Namespace != "" {
			names = append(names, o.Namespace+"/"+o.Name)
		} else if o.Kind.Name != "APIService" {
			names = append(names, `"`+o.Name+`"`)
		}
	}
	for _, log := range w.Guard.Logs() {
		for _, line := range slices.Backward(process.ErrorLines(log.From(w.logs[log]))) {
			// Controllers log a lost race as an error, and then simply try again.
			routine := strings.Contains(line, "the object has been modified") || strings.Contains(line, "not found") || strings.Contains(line, "being terminated")
			if !routine && slices.ContainsFunc(names, func(name string) bool { return strings.Contains(line, name) }) {
				// One line a process is enough, since a failure repeats with each retry.
				entries = append(entries, log.Name()+": "+strings.TrimSpace(process.Tail(process.Redact(line), 1)))
				break
			}
		}
	}
	return entries
}
