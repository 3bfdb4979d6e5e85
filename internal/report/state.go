package report

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/polls"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// These limit the explanation of stuck objects. After so many lines, the rest are only counted.
	briefLines, fullLines = 6, 200
	// firstPass is how long after a namespace's deletion the namespace controller has made its
	// first attempt to empty it. It allows for the timestamp being rounded down to a second.
	firstPass = 7 * time.Second
	// mostUnlisted is how many kinds are named that cannot be listed. More than that have one cause.
	mostUnlisted = 3
)

// state returns why some of the objects are stuck, and why others are not ready.
func state(ctx context.Context, cluster explain.Cluster, objects []kube.Object, style Style) Report {
	limit := fullLines
	if style == Short {
		limit = briefLines
	}
	// Namespaces come first, because explaining one also explains its contents.
	terminating := kube.Filter(objects, kube.Object.Terminating)
	terminating = slices.Concat(kube.Filter(terminating, isNamespace), slices.DeleteFunc(terminating, isNamespace))
	return slices.Concat(
		objectEntries(Stuck, cluster.ExplainAll(ctx, terminating, limit)...),
		objectEntries(Unready, cluster.Unready(ctx, objects)...),
	)
}

func isNamespace(o kube.Object) bool { return o.Kind.Is("namespaces") }

// background is like state, for objects that nobody has asked about. It leaves out those that are
// about to go. Most tests end by deleting their namespaces, so it has one line for all that are only
// waiting out the controller's delay.
func background(ctx context.Context, cluster explain.Cluster, objects []kube.Object, style Style) Report {
	delayed := !cluster.Fast && cluster.Status(controllers.Namespace).Runs()
	waits := func(o kube.Object) bool {
		return delayed && isNamespace(o) && o.Terminating() && time.Since(o.DeletionTimestamp.Time) < firstPass
	}
	r := state(ctx, cluster, slices.DeleteFunc(slices.Clone(objects), waits), style)
	r = slices.DeleteFunc(r, func(e Entry) bool { return strings.HasSuffix(e.Text, explain.GoesShortly) })
	if waiting := kube.Filter(objects, waits); len(waiting) > 0 {
		names := explain.NameGroup("Namespace", waiting[0].Name, len(waiting))
		r = append(r, objectEntries(Waiting, names+": the namespace controller starts only after 5s; "+cure.FastNamespaces)...)
	}
	return r
}

// splitAwaited separates the objects that some polls read, and everything that those own, from the rest.
func splitAwaited(objects []kube.Object, awaited []polls.Poll) (wanted, others []kube.Object) {
	return splitFamily(objects, func(o kube.Object) bool {
		return slices.ContainsFunc(awaited, func(p polls.Poll) bool { return p.Covers(audit.RefOf(o)) })
	})
}

// splitFamily separates the objects that isRoot accepts, and everything that those own, from the rest.
func splitFamily(objects []kube.Object, isRoot func(kube.Object) bool) (members, others []kube.Object) {
	family := kube.UIDs(kube.Filter(objects, isRoot))
	kube.Dependents(objects, family, kube.AnyOwner)
	belongs := func(o kube.Object) bool { return family.Has(o.UID) }
	return kube.Filter(objects, belongs), slices.DeleteFunc(slices.Clone(objects), belongs)
}

// warnings returns the Warning Events in some namespaces that keep accepts, unless they have been overcome.
// existing is all that those namespaces hold. A warning about one of the wanted objects counts as evidence.
func (b *Builder) warnings(ctx context.Context, namespaces []string, keep func(corev1.Event) bool, existing []kube.Object, wanted sets.Set[types.UID]) (r Report) {
	var events []corev1.Event
	for _, namespace := range namespaces {
		// A failure to list has been reported along with the objects.
		if list, err := b.Client.CoreV1().Events(namespace).List(ctx, metav1.ListOptions{FieldSelector: "type=" + corev1.EventTypeWarning}); err == nil {
			events = append(events, list.Items...)
		}
	}
	for _, event := range b.Standing(ctx, slices.DeleteFunc(events, func(e corev1.Event) bool { return !keep(e) }), existing) {
		about := event.InvolvedObject
		found := objectEntries(Warnings, printable.Line(fmt.Sprintf("%s %s: %s: %s", about.Kind, kube.QualifiedName(about.Namespace, about.Name), event.Reason, event.Message)))
		if wanted.Has(about.UID) {
			found = found.with(Hurt)
		}
		r = append(r, found...)
	}
	return r
}

// Survey reports on the present state of all the objects in a namespace, or in the whole cluster for "".
// style is the one that the report is meant for.
func (b *Builder) Survey(ctx context.Context, namespace string, style Style) (Report, error) {
	b.Record.CatchUp()
	listing, err := b.list(ctx, namespace)
	if err != nil {
		return nil, err
	}
	if namespace != "" {
		itself, exists, err := b.Client.Get(ctx, kube.NamespaceKind(), "", namespace, "")
		if exists {
			listing.Objects = append(listing.Objects, itself)
		} else if err == nil {
			return nil, fmt.Errorf("there is no namespace %q", namespace)
		}
	}
	describe := background
	if style == Whole {
		describe = state
	}
	r := describe(ctx, b.AskedAbout(""), listing.Objects, style)
	failed := slices.DeleteFunc(listing.Failed, func(e kube.ListError) bool {
		return !kube.Refused(e.Err) && r.mentions(e.Kind.GroupResource().String())
	})
	r = append(r, entries(Stuck, unlisted(failed)...)...)
	if refused := len(slices.DeleteFunc(failed, func(e kube.ListError) bool { return !kube.Refused(e.Err) })); refused > 0 {
		r = append(r, entries(Stuck, fmt.Sprintf("%d kinds were not looked at, because this user may not list them", refused))...)
	}
	return r, nil
}

// unlisted describes the failures to list a kind, other than for lack of permission.
func unlisted(failures []kube.ListError) (lines []string) {
	for _, failed := range failures {
		if !kube.Refused(failed.Err) {
			lines = append(lines, failed.Error())
		}
	}
	if len(lines) > mostUnlisted {
		return []string{fmt.Sprintf("%d kinds cannot be listed; is etcd running? For example, %s", len(lines), lines[0])}
	}
	return lines
}
