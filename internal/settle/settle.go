// Package settle waits until neither the operator nor the cluster has anything left to do, and says
// why if they never get there.
//
// The order of the checks is the proof. First the cluster is at rest, so the API server's caches hold
// its final state. Then every handler has seen that state, and so has queued its requests. Then no
// request is left. And nothing has happened since the first check that could wake the cluster again.
package settle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// Limit is how long a wait may take while things keep happening.
const Limit = 2 * time.Minute

// A Subject is the part of a cluster, and of its operator, that is one test's.
type Subject struct {
	Test scope.Test
	// Covers is its scope, which includes the namespaces in Own.
	Covers   scope.Func
	Own      []string
	Operator *operator.Operator
	Activity func(context.Context, activity.Query) (activity.Activity, error)
	Client   *kube.Client
	// Debugged is set if a reconcile may be standing at a breakpoint, and so may take any time.
	Debugged bool
}

// Settle returns nil once nothing is left to do.
func (s Subject) Settle(ctx context.Context) error { return s.await(ctx, true) }

// Drain is like Settle, but does not wait for the operator's timers and retries.
func (s Subject) Drain(ctx context.Context) error { return s.await(ctx, false) }

// Requeue fires every timer of the operator's, and settles.
func (s Subject) Requeue(ctx context.Context) error {
	// The reconciles that are still to run may set timers too.
	if err := s.Drain(ctx); err != nil {
		return err
	}
	for _, item := range s.Operator.Items(s.Operator.Managers(s.Test), s.Covers) {
		item.Fire()
	}
	return s.Settle(ctx)
}

// Restart replaces each manager with a new one, and settles.
func (s Subject) Restart(ctx context.Context) error {
	w := &wait{Subject: s, managers: s.Operator.Managers(s.Test)}
	if len(w.managers) == 0 {
		return errors.New("no manager serves this test; run the operator with kcmtest.Manager")
	}
	// The new managers know nothing of the old ones' panics and denials.
	w.items = s.Operator.Items(w.managers, s.Covers)
	if err := w.fail(w.panics()...); err != nil {
		return err
	}
	for _, manager := range w.managers {
		if err := manager.Restart(); err != nil {
			return err
		}
	}
	return s.Settle(ctx)
}

// A wait is one attempt to settle.
type wait struct {
	Subject
	began time.Time
	// minds is set if the operator's timers and retries count as something left to do.
	minds bool

	managers []*operator.Manager
	items    []operator.Item
	// worked is when the control plane last changed something.
	worked time.Time
	// calm is when only timers were first found to be left, since things last moved.
	calm time.Time
	// isCalm is set unless things have moved since.
	isCalm bool
}

func (s Subject) await(ctx context.Context, minds bool) error {
	w := &wait{Subject: s, began: time.Now(), minds: minds}
	var pending string
	err := kube.Poll(ctx, func() (bool, error) {
		now, err := w.step(ctx)
		if ctx.Err() != nil {
			return false, nil //nolint:nilerr // The time-out has cut the step short.
		}
		pending = now
		return pending == "", err
	})
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() != nil {
		return w.timedOut(ctx, cmp.Or(pending, "the API server does not answer"))
	}
	return err
}

// step returns what is left to do, or "".
func (w *wait) step(ctx context.Context) (pending string, _ error) {
	began := time.Now()
	pending, err := w.survey(began)
	if err != nil {
		return "", err
	}
	if err := w.judge(ctx); err != nil {
		return "", err
	}
	if w.isCalm {
		pending = cmp.Or(pending, w.timers(began))
	}
	if pending == "" {
		pending = w.aftermath()
	}
	if pending != "" {
		return pending, nil
	}

	cluster, err := w.look(ctx)
	if cluster != "" || err != nil {
		return cluster, err
	}
	if lag := w.Operator.Lagging(ctx, w.managers, w.Covers); lag != "" {
		return lag, nil
	}
	if pending, err := w.survey(began); pending != "" || err != nil {
		return pending, err
	}
	if !w.isCalm {
		w.calm, w.isCalm = time.Now(), true
	}
	if timer := w.timers(began); timer != "" {
		return timer, nil
	}
	return "", w.fail(w.panics()...)
}

// aftermath says what is still being done for reconciles that have ended. That cannot be told apart
// from other tests', and a recorder whose request fails tries again for minutes, so it has a limit.
func (w *wait) aftermath() string {
	var ended time.Time
	prompted := w.moved()
	for _, item := range w.items {
		ended = track.Latest(ended, item.Ended)
		if item.Prompted.Equal(item.Finished) {
			prompted = track.Latest(prompted, item.Ended)
		}
	}
	if time.Since(prompted) > activity.Horizon {
		return ""
	}
	return w.Operator.Aftermath(ended)
}

// look says what the cluster is doing.
func (w *wait) look(ctx context.Context) (pending string, _ error) {
	query := activity.Query{Own: w.Own}
	for _, item := range w.items {
		if !beating(item) {
			query.TimedChange = track.Latest(query.TimedChange, item.TimedChange)
		}
	}
	cluster, err := w.Activity(ctx, query)
	w.worked = cluster.Worked
	if cluster.Stalled && time.Since(w.began) > patience {
		return "", errors.New(cluster.Pending)
	}
	return cluster.Pending, err
}

// survey reads the operator's state. It returns what the operator is doing, or has done since a
// time, apart from the timers that have changed nothing.
func (w *wait) survey(since time.Time) (pending string, _ error) {
	known := w.managers
	w.managers = w.Operator.Managers(w.Test)
	if strangers := w.Operator.Strangers(w.Covers); len(w.managers) == 0 && len(strangers) > 0 {
		return "", fmt.Errorf("something is watching %s through the environment's config, and kcmenv cannot know when that has finished; "+
			"if it is your operator, run it with kcmtest.Manager, and otherwise stop the watch first", strings.Join(strangers, ", "))
	}
	starting, err := w.Operator.Starting(w.managers)
	if err != nil {
		return "", err
	}
	w.items = w.Operator.Items(w.managers, w.Covers)
	w.isCalm = w.calm.After(w.moved())
	if known != nil && !slices.Equal(known, w.managers) {
		starting = "a manager has just started or stopped"
	}
	for _, item := range w.items {
		if item.Queue.Prompted || item.Prompted.After(since) || item.Changed.After(since) {
			pending = fmt.Sprintf("%s is at work on %s", item.Controller(), item.Object())
		}
	}
	return cmp.Or(starting, pending), nil
}
