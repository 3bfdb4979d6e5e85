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

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
)

// gather returns the whole report.
func (w Window) gather(ctx context.Context) Report {
	objects, unreadable := w.testsObjects(ctx)
	r := state(ctx, w.Cluster, objects, Scope{Unready: true, Brief: true})
	w.Record.CatchUp()
	w.addRecorded(r)
	r.Add(Broken, w.failures(len(unreadable) > 0)...)
	r.Add(Broken, unreadable...)
	r.Add(Operator, w.Operator.Findings(w.test, w.covers, w.opened)...)
	r.Add(Refused, w.denials(ctx, r.Texts(Stuck))...)
	r.Add(Warnings, w.warnings(ctx)...)
	r.Add(Logged, w.loggedErrors(objects)...)
	return r
}

// testsObjects returns the objects that were written or read during the window, and
// everything that they own. unreadable holds a message for each failure to list.
func (w Window) testsObjects(ctx context.Context) (objects []kube.Object, unreadable []string) {
	w.Record.CatchUp()
	listing, err := w.list(ctx, w.listed()...)
	if err != nil {
		return nil, []string{"the cluster cannot be read: " + printable.Line(err.Error())}
	}
	for _, failed := range listing.Failed {
		if !kube.Refused(failed.Err) {
			unreadable = append(unreadable, failed.Error())
		}
	}
	covered := kube.Filter(listing.Objects, func(o kube.Object) bool { return w.covers(home(o.Kind.GroupResource(), o.Namespace, o.Name)) })
	family := kube.UIDs(kube.Filter(covered, func(o kube.Object) bool {
		return kube.VersionOf(o.ResourceVersion) > w.version || w.Record.AskedSince(o, w.opened)
	}))
	kube.Dependents(covered, family, kube.AnyOwner)
	return kube.Filter(covered, func(o kube.Object) bool { return family.Has(o.UID) }), unreadable
}

// failures returns the errors that kcmenv logged during the window. If the cluster is unreadable or
// a controller is dead, it includes earlier errors too, since one may be the cause.
func (w Window) failures(unreadable bool) (entries []string) {
	since := w.opened
	if unreadable || slices.ContainsFunc(controllers.Basic(), func(name string) bool { return w.Status(name).State == controllers.Dead }) {
		since = time.Time{}
	}
	for _, failure := range w.Logger.ErrorsSince(since) {
		entries = append(entries, process.Redact(failure.Error()))
	}
	return entries
}

// denials returns the RBAC denials in the window, except those that the explanation of a
// stuck object already gives.
func (w Window) denials(ctx context.Context, stuck []string) (entries []string) {
	if w.Log.Off() != nil {
		return nil
	}
	lost := cmp.Or(w.Log.Check(ctx, w.Client), w.Log.Lost())
	for _, denial := range w.Denials.Since(w.opened) {
		if w.coversDenial(denial) && !strings.Contains(strings.Join(stuck, "\n"), denial.String()) {
			entries = append(entries, denial.String())
		}
	}
	if lost != nil {
		entries = append(entries, "some denials and deletions cannot be observed: "+lost.Error())
	}
	return entries
}

// coversDenial reports whether a denial concerns this test. A cluster-wide denial concerns
// every test, because it keeps an operator's cache from syncing. The exception is a denial
// to a service account in another test's namespace.
func (w Window) coversDenial(denial rbac.Denial) bool {
	if denial.Namespace != "" {
		return w.covers(denial.Namespace)
	}
	home, _, _ := strings.Cut(strings.TrimPrefix(denial.User, "system:serviceaccount:"), ":")
	return w.Namespaces.UsedBy(w.test)(home)
}

func (w Window) warnings(ctx context.Context) (entries []string) {
	for _, namespace := range w.listed() {
		events, err := w.Client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=" + corev1.EventTypeWarning})
		if err != nil {
			continue // testsObjects has reported it.
		}
		slices.SortFunc(events.Items, func(a, b corev1.Event) int {
			return cmp.Compare(kube.VersionOf(b.ResourceVersion), kube.VersionOf(a.ResourceVersion))
		})
		for _, event := range events.Items {
			if about := event.InvolvedObject; w.covers(event.Namespace) && kube.VersionOf(event.ResourceVersion) > w.version {
				entries = append(entries, printable.Line(fmt.Sprintf("%s %s: %s: %s", about.Kind, kube.QualifiedName(about.Namespace, about.Name), event.Reason, event.Message)))
			}
		}
	}
	return entries
}

// loggedErrors returns the errors in the processes' logs that mention one of the test's objects.
func (w Window) loggedErrors(objects []kube.Object) (entries []string) {
	var names []string
	for _, o := range objects {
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
				// One line for each process is enough, since a failure repeats with each retry.
				entries = append(entries, log.Name()+": "+strings.TrimSpace(process.Tail(process.Redact(line), 1)))
				break
			}
		}
	}
	return entries
}
