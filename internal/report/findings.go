package report

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/polls"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
)

// gather returns the whole report, on the cluster as it is now.
func (w Window) gather(ctx context.Context) Report {
	w.Record.CatchUp()
	// These go by the clock, so they come before the requests, which take time.
	awaited := w.Record.Polls().Awaited(func(p polls.Poll) bool { return p.Last.After(w.opened) && w.covers(p.Home()) })
	recorded, denied := w.recorded(awaited), w.denials()

	listing, err := w.list(ctx, w.listed()...)
	unreadable := unlisted(listing.Failed)
	if err != nil {
		unreadable = []string{"the cluster cannot be read: " + printable.Line(err.Error())}
	}
	objects := w.testsObjects(listing.Objects)
	wanted, others := splitAwaited(objects, awaited)
	present := slices.Concat(state(ctx, w.Cluster, wanted, Short).with(Hurt), background(ctx, w.Cluster, others, Short))
	isNew := func(e corev1.Event) bool {
		return w.covers(e.Namespace) && kube.VersionOf(e.ResourceVersion) > w.version
	}
	return slices.Concat(
		entries(Broken, append(w.failures(len(unreadable) > 0), unreadable...)...).with(Hurt),
		entries(Operator, w.Operator.Findings(w.test, w.covers, w.opened)...).with(Hurt),
		present, recorded,
		// The explanation of a stuck object may give a denial already.
		slices.DeleteFunc(denied, func(e Entry) bool { return present.mentions(e.Text) }),
		w.warnings(ctx, w.listed(), isNew, listing.Objects, kube.UIDs(wanted)),
		entries(Logged, w.loggedErrors(objects)...),
		w.gaps(ctx),
	)
}

// testsObjects returns the objects that were written or read during the window, and everything that they own.
func (w Window) testsObjects(all []kube.Object) []kube.Object {
	covered := kube.Filter(all, func(o kube.Object) bool { return w.covers(audit.RefOf(o).Home()) })
	used, _ := splitFamily(covered, func(o kube.Object) bool {
		return kube.VersionOf(o.ResourceVersion) > w.version || w.Record.Polls().ReadSince(audit.RefOf(o), w.opened)
	})
	return used
}

// failures returns the errors that kcmenv logged during the window. If the cluster is unreadable or
// a controller is dead, it includes earlier errors too, since one may be the cause.
func (w Window) failures(unreadable bool) (lines []string) {
	since := w.opened
	if unreadable || slices.ContainsFunc(controllers.Basic(), func(name string) bool { return w.Status(name).State == controllers.Dead }) {
		since = time.Time{}
	}
	for _, failure := range w.Logger.ErrorsSince(since) {
		lines = append(lines, process.Redact(failure.Error()))
	}
	return lines
}

// denials returns the RBAC denials in the window. One from its last moment counts as evidence.
func (w Window) denials() (r Report) {
	latest := w.Denials.Since(time.Now().Add(-lastMoment))
	for _, denial := range w.Denials.Since(w.opened) {
		if !w.coversDenial(denial) {
			continue
		}
		found := entries(Refused, denial.String())
		if slices.Contains(latest, denial) {
			found = found.with(Hurt)
		}
		r = append(r, found...)
	}
	return r
}

// gaps returns an entry if the audit log has missed something.
func (b *Builder) gaps(ctx context.Context) Report {
	if b.Log.Off() != nil {
		return nil
	}
	if lost := cmp.Or(b.Log.Check(ctx, b.Client), b.Log.Lost()); lost != nil {
		return entries(Unknown, "some denials and deletions cannot be observed: "+lost.Error())
	}
	return nil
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

// loggedErrors returns the errors in the processes' logs that mention one of the test's objects.
func (w Window) loggedErrors(objects []kube.Object) (lines []string) {
	var names []string
	for _, o := range objects {
		if o.Namespace != "" {
			names = append(names, o.Namespace+"/"+o.Name)
		} else if !o.Kind.Is("apiservices.apiregistration.k8s.io") {
			names = append(names, `"`+o.Name+`"`)
		}
	}
	for _, log := range w.Guard.Logs() {
		for _, line := range slices.Backward(process.ErrorLines(log.From(w.logs[log]))) {
			// Controllers log a lost race as an error, and then simply try again.
			routine := strings.Contains(line, "the object has been modified") || strings.Contains(line, "not found") || strings.Contains(line, "being terminated")
			if !routine && slices.ContainsFunc(names, func(name string) bool { return strings.Contains(line, name) }) {
				// One line for each process is enough, since a failure repeats with each retry.
				lines = append(lines, log.Name()+": "+strings.TrimSpace(process.Tail(process.Redact(line), 1)))
				break
			}
		}
	}
	return lines
}
