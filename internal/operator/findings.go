package operator

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

const (
	longestMessage = 1000
	// A report mentions a reconcile that has run for this long, and a loop of this many reconciles.
	longReconcile = 2 * time.Second
	longLoop      = 50
)

func oneLine(message string) string {
	if characters := []rune(message); len(characters) > longestMessage {
		message = fmt.Sprintf("%s... (%d more characters)", string(characters[:longestMessage]), len(characters)-longestMessage)
	}
	return printable.Line(message)
}

// Span returns how long ago a time was, to a tenth of a second.
func Span(since time.Time) time.Duration { return time.Since(since).Round(100 * time.Millisecond) }

// Describe returns a sentence about one of the item's failures. A panic's frames follow on further lines.
func (i Item) Describe(f *Failure) string {
	message := oneLine(f.Err.Error())
	switch {
	case f.Frames != nil:
		sentence := fmt.Sprintf("%s has panicked %s while reconciling %s: %s", i.Controller(), printable.Times(i.Panic.Count), i.Object(), message)
		return strings.Join(append([]string{sentence}, f.Frames...), "\n  ")
	case f != i.Failure:
		return fmt.Sprintf("%s failed %s to reconcile %s, though a later reconcile succeeded: %s", i.Controller(), printable.Times(f.Count), i.Object(), message)
	case f.Terminal():
		return fmt.Sprintf("%s has given up on %s, and will not retry: %s", i.Controller(), i.Object(), message)
	default:
		return fmt.Sprintf("%s has failed %s to reconcile %s: %s", i.Controller(), printable.Times(f.Count), i.Object(), message)
	}
}

// history returns the items within a scope of the stopped managers too, the last to run first.
func (o *Operator) history(managers func(*Manager) bool, covers scope.Func) []Item {
	var all []*Manager
	o.locked(func() { all = slices.Concat(o.running, o.stopped) })
	items := o.Items(slices.DeleteFunc(all, func(m *Manager) bool { return !managers(m) }), covers)
	slices.SortFunc(items, func(a, b Item) int { return b.Began.Compare(a.Began) })
	return slices.DeleteFunc(items, func(i Item) bool { return i.Began.IsZero() })
}

func everyManager(*Manager) bool { return true }

// Findings returns what has gone wrong in a test's operator within a scope since a time, with the
// likeliest cause of a failure first.
func (o *Operator) Findings(test scope.Test, covers scope.Func, since time.Time) []string {
	serves := func(m *Manager) bool { return o.namespaces.Serves(m.test, test) }
	present, past := o.findings(o.history(serves, covers), since)
	return append(present, past...)
}

// Troubles returns what is wrong now with the operator's work in the home of an object.
func (o *Operator) Troubles(object kube.Object) []string {
	running := func(m *Manager) (running bool) {
		o.locked(func() { running = !m.stopping })
		return running
	}
	present, _ := o.findings(o.history(running, func(home string) bool { return home == scope.Home(object.Namespace, object.Name) }), time.Time{})
	return present
}

func (o *Operator) findings(items []Item, since time.Time) (present, past []string) {
	o.log.Sync()
	var hints []string
	for _, i := range items {
		// A reconcile in a long back-off may not have run since, and still be the cause.
		if i.Failure != nil && (i.Failure.At.After(since) || !i.stopped && !i.Failure.Terminal()) {
			present = append(present, i.Describe(i.Failure))
		}
		switch {
		case i.Failure != nil && i.Failure.Frames != nil:
		case i.Panic != nil && i.Panic.At.After(since):
			past = slices.Insert(past, 0, i.Describe(i.Panic))
		case i.Failure == nil && i.Cured != nil && i.Cured.At.After(since):
			past = append(past, i.Describe(i.Cured))
		}
		switch {
		case i.Reconciling() && time.Since(i.Began) > longReconcile:
			hints = append(hints, fmt.Sprintf("%s has been reconciling %s for %s", i.Controller(), i.Object(), Span(i.Began)))
		case i.Loop.Runs >= longLoop && i.Ended.After(since) && time.Since(i.Loop.Last) < LoopGap:
			hints = append(hints, fmt.Sprintf("%s has reconciled %s %d times without a rest; kcmtest.Settle tells what keeps changing", i.Controller(), i.Object(), i.Loop.Runs))
		case !i.Reconciling():
			hints = append(hints, o.missingWatches(i, since)...)
		}
	}
	return append(present, hints...), past
}

// missingWatches names the kinds of an item's children that have changed unnoticed since a time.
func (o *Operator) missingWatches(i Item, since time.Time) (findings []string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	r := i.controller.records[i.request]
	if r == nil {
		return nil
	}
	children := slices.SortedFunc(maps.Values(r.children), func(a, b kube.Object) int { return cmp.Compare(a.String(), b.String()) })
	children = slices.DeleteFunc(children, func(child kube.Object) bool {
		changed := o.childChanged[audit.RefOf(child)]
		return !changed.After(i.Ended) || changed.Before(since) || i.controller.ownerWatches(child.Kind)
	})
	for _, child := range slices.CompactFunc(children, func(a, b kube.Object) bool { return a.Kind == b.Kind }) {
		findings = append(findings, fmt.Sprintf("%s changed after %s last reconciled %s, and no controller of that watches %s; add Owns or Watches for the kind %s",
			child, i.Controller(), i.Object(), child.Kind.GroupResource(), child.Kind.Name))
	}
	return findings
}

// ownerWatches reports whether c, or another controller of the same kind, watches a kind. The caller
// must hold the lock.
func (c *Controller) ownerWatches(kind kube.Kind) bool {
	return slices.ContainsFunc(c.manager.controllers, func(other *Controller) bool {
		return (other == c || other.own == c.own && c.own != kube.Kind{}) && other.watches.Has(kind.GroupResource())
	})
}

// LastReconcile says when an object was last reconciled, and how that ended. It returns "" if it never was.
func (o *Operator) LastReconcile(object kube.Object) string {
	for _, i := range o.history(everyManager, func(home string) bool { return home == scope.Home(object.Namespace, object.Name) }) {
		about := i.own.GroupResource() == object.Kind.GroupResource()
		if i.own == (kube.Kind{}) {
			o.locked(func() { about = i.controller.watches.Has(object.Kind.GroupResource()) })
		}
		// An earlier reconcile was of another object with the same name.
		if about && i.request.Name == object.Name && i.request.Namespace == object.Namespace && !i.Began.Before(object.CreationTimestamp.Time) {
			return i.outcome()
		}
	}
	return ""
}

func (i Item) outcome() string {
	if i.Reconciling() {
		return fmt.Sprintf("%s has been reconciling it for %s", i.Controller(), Span(i.Began))
	}
	var end string
	switch {
	case i.Failure != nil:
		end = "failed: " + oneLine(i.Failure.Err.Error())
	case i.Result.RequeueAfter > 0:
		end = fmt.Sprintf("asked to run again after %s, which kcmtest.Requeue skips", i.Result.RequeueAfter)
	default:
		end = "returned no error"
	}
	if i.stopped {
		end += "; its manager has stopped since"
	}
	return fmt.Sprintf("%s last reconciled it %s ago, and %s", i.Controller(), Span(i.Ended), end)
}
