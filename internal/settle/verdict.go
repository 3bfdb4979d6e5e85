package settle

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	// patience is how long a reconcile may keep failing, or keep running again, within one wait.
	patience = 5 * time.Second
	// stillTime is how long everything else must have stood still by then. The operator may only be
	// waiting for the cluster, or for another of its controllers.
	stillTime = 2500 * time.Millisecond
	// slowestReconcile is how long one reconcile is waited for.
	slowestReconcile = 30 * time.Second
	// grantTime is how long an informer may be denied, in case the operator is just granting itself a role.
	grantTime = time.Second

	// shortestLoop is how many reconciles in a row make a loop. It takes twice as many if they mostly wait
	// for a worker, because many sound objects can keep each other waiting for long.
	shortestLoop = 10
	// A loop or a failure that has changed more than a status so often keeps the cluster busy by
	// itself. It is not waiting for the cluster.
	loopsWrites, failuresWrites = 30, 5
	// mostShown limits the reconciles, and the objects, that a message describes.
	mostShown = 5
)

// judge returns an error if the operator is not going to settle.
func (w *wait) judge(ctx context.Context) error {
	if panics := w.panics(); len(panics) > 0 {
		return w.fail(panics...)
	}
	if w.lasted(w.began, grantTime) {
		err := w.Operator.FailingInformer(ctx, w.managers)
		if apierrors.IsForbidden(err) || err != nil && w.lasted(w.began, patience) {
			return w.fail(err.Error())
		}
	}
	if slow := w.slow(); len(slow) > 0 {
		return w.fail(describe(slow, describeSlow)...)
	}
	stuck, hot := w.filter(w.stuck), w.filter(w.hot)
	if len(stuck) == 0 && len(hot) == 0 {
		return nil
	}
	if _, err := w.look(ctx); err != nil {
		return err
	}
	if w.progressing() && !slices.ContainsFunc(slices.Concat(stuck, hot), keepsClusterBusy) {
		return nil
	}
	// Those that the hot ones fight with may have begun a moment later.
	if len(hot) > 0 {
		hot = w.filter(looping)
	}
	return w.fail(append(describe(stuck, describeFailure), w.describeLoops(ctx, hot)...)...)
}

// slow returns the reconciles that have taken too long. One in another test's namespace counts only if
// this test's are queued behind it.
func (w *wait) slow() []operator.Item {
	if w.Debugged || !w.lasted(w.began, slowestReconcile) {
		return nil
	}
	return slices.DeleteFunc(w.Operator.Items(w.managers, func(string) bool { return true }), func(item operator.Item) bool {
		behind := func(own operator.Item) bool { return own.Queue.Queued && own.Controller() == item.Controller() }
		return !item.Reconciling() || !w.lasted(item.Began, slowestReconcile) || !w.Covers(item.Home()) && !slices.ContainsFunc(w.items, behind)
	})
}

func (w *wait) filter(keep func(operator.Item) bool) (items []operator.Item) {
	for _, item := range w.items {
		if keep(item) {
			items = append(items, item)
		}
	}
	return items
}

// lasted reports whether something that began at a time has gone on for so long during the wait.
func (w *wait) lasted(since time.Time, span time.Duration) bool {
	return time.Since(track.Latest(since, w.began)) > span
}

// stuck goes by the last failure, since the reconcile after that may be slow, and succeed.
func (w *wait) stuck(item operator.Item) bool {
	f := item.Failure
	return failing(item) && f.Count > 1 && !f.LostRace() && f.At.Sub(track.Latest(f.Since, w.began)) > patience
}

func (w *wait) hot(item operator.Item) bool {
	return looping(item) && item.Began.Sub(track.Latest(item.Loop.Since, w.began)) > patience
}

func looping(item operator.Item) bool {
	loop, fewest := item.Loop, shortestLoop
	if loop.Queued > loop.Last.Sub(loop.Since)/2 {
		fewest *= 2
	}
	return loop.Runs >= fewest && (item.Queue.Prompted || item.Reconciling() || time.Since(loop.Last) < operator.LoopGap)
}

func keepsClusterBusy(item operator.Item) bool {
	return item.Loop.Writing >= loopsWrites || item.Failure != nil && item.Failure.Writing >= failuresWrites
}

// progressing reports whether the cluster, or a sound part of the operator, has been at work lately.
// That part may only be reacting to the unsound one, so it does not count for ever.
func (w *wait) progressing() bool {
	atWork := func(item operator.Item) bool {
		slow := item.Queue.Prompted && item.Reconciling() && time.Since(item.Began) > operator.LoopGap
		beat := item.Changed.Equal(item.TimedChange) && item.Fired.Delay >= operator.SlowTimer
		return item.Failure == nil && !looping(item) && (slow || !beat && time.Since(item.Changed) < stillTime)
	}
	return time.Since(w.worked) < stillTime || time.Since(w.began) < slowestReconcile && slices.ContainsFunc(w.items, atWork)
}

func (w *wait) panics() []string {
	return describe(w.filter(operator.Item.TakePanic), func(item operator.Item) string { return item.Describe(item.Panic) })
}

func describeFailure(item operator.Item) string { return item.Describe(item.Failure) }

func describeSlow(item operator.Item) string {
	return fmt.Sprintf("%s has been reconciling %s for %s, and is here:\n%s", item.Controller(), item.Object(), operator.Span(item.Began), printable.Indent(item.Stack()))
}

func describe(items []operator.Item, sentence func(operator.Item) string) (lines []string) {
	slices.SortFunc(items, func(a, b operator.Item) int {
		return strings.Compare(a.Object()+a.Controller(), b.Object()+b.Controller())
	})
	for _, item := range items[:min(len(items), mostShown)] {
		lines = append(lines, sentence(item))
	}
	if len(items) > mostShown {
		lines = append(lines, fmt.Sprintf("and %d more", len(items)-mostShown))
	}
	return lines
}

// fail returns an error that gives the causes, and what RBAC has refused the operator. It returns
// nil if there is nothing to say.
func (w *wait) fail(causes ...string) error {
	var denials []string
	for _, denial := range w.Operator.TakeDenials(w.managers, w.Covers) {
		denials = append(denials, "RBAC refuses the operator: "+denial.String())
	}
	slices.Sort(denials)
	denials = slices.Compact(denials)
	causes = append(causes, denials[:min(len(denials), 2*mostShown)]...)
	if len(causes) == 0 {
		return nil
	}
	return errors.New("the operator does not settle:\n" + printable.Indent(strings.Join(causes, "\n")))
}

// timedOut returns the error for a wait whose time has run out while something was pending.
func (w *wait) timedOut(ctx context.Context, pending string) error {
	causes := slices.Concat(
		[]string{fmt.Sprintf("after %s, %s", operator.Span(w.began), pending)},
		describe(w.filter(failing), describeFailure),
		w.describeLoops(context.WithoutCancel(ctx), w.filter(looping)),
		describe(w.filter(func(item operator.Item) bool { return item.Reconciling() && !looping(item) }), describeSlow),
	)
	if len(w.managers) == 0 {
		return errors.New("the cluster does not settle: " + causes[0])
	}
	return w.fail(causes...)
}
