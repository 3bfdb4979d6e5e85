package kcmtest_test

import (
	"errors"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"k8s.io/client-go/util/workqueue"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// ignoreUpdates leaves only timers to run a reconciler again.
func ignoreUpdates(b *builder.Builder) { b.WithEventFilter(predicate.GenerationChangedPredicate{}) }

func TestShortStepsAreFollowedToTheirEnd(t *testing.T) {
	for name, step := range map[string]struct {
		result ctrl.Result
		count  int
	}{
		"of 100 ms":    {ctrl.Result{RequeueAfter: 100 * time.Millisecond}, 15},
		"of a second":  {ctrl.Result{RequeueAfter: time.Second}, 3},
		"of a backoff": {ctrl.Result{Requeue: true}, 14}, //nolint:staticcheck // Operators still use it.
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.build = ignoreUpdates
			f.start(func(p pass) (ctrl.Result, error) {
				if int(p.n) > step.count {
					return ctrl.Result{}, p.set("done", 1)
				}
				return step.result, p.set("step", int(p.n))
			})
			f.settle()
			f.wantData("done", "1")
		})
	}
}

func TestAPollIsSettledOnceItHasSeenTheWorld(t *testing.T) {
	for _, period := range []time.Duration{20 * time.Millisecond, time.Second} {
		t.Run(period.String(), func(t *testing.T) {
			f := newFixture(t)
			var outside atomic.Int32
			f.start(func(p pass) (ctrl.Result, error) {
				return ctrl.Result{RequeueAfter: period}, p.set("outside", int(outside.Load()))
			})
			f.settle()
			outside.Store(7)
			f.settle()
			f.wantData("outside", "7")
		})
	}
}

func TestManyPollsThatWriteWhatIsThereAreSettled(t *testing.T) {
	f := newFixture(t)
	f.run(func(p pass) (ctrl.Result, error) {
		time.Sleep(20 * time.Millisecond)
		return ctrl.Result{RequeueAfter: 50 * time.Millisecond}, p.set("polled", 1)
	})
	for i := range 10 {
		polled := f.it()
		polled.Name += strconv.Itoa(i)
		f.Add(polled)
	}
	f.user.deadline = time.Now().Add(time.Minute)
	f.settle()
}

func TestAHeartbeatIsSettled(t *testing.T) {
	f := newFixture(t)
	f.build = ignoreUpdates
	f.start(func(p pass) (ctrl.Result, error) {
		return ctrl.Result{RequeueAfter: time.Second}, p.set("beat", int(p.n))
	})
	f.settle()
	before := f.runs.Load()
	f.settle()
	if beats := f.runs.Load() - before; before < 4 || beats > 3 {
		t.Errorf("the first Settle waited for %d beats, and the second for %d", before, beats)
	}
}

func TestEarlierTimersDoNotMakeAStepAHeartbeat(t *testing.T) {
	f := newFixture(t)
	f.build = ignoreUpdates
	const requeues = 6
	f.start(func(p pass) (ctrl.Result, error) {
		if p.n == 1+requeues {
			return ctrl.Result{RequeueAfter: time.Second}, p.set("runs", int(p.n))
		}
		return ctrl.Result{RequeueAfter: time.Hour}, p.set("runs", int(p.n))
	})
	for range requeues {
		kcmtest.Requeue(f.user, f.env)
	}
	f.wantData("runs", strconv.Itoa(2+requeues))
}

func TestRequeueFiresALongTimerOnce(t *testing.T) {
	withEachQueue(t, func(f *fixture) {
		f.start(func(pass) (ctrl.Result, error) { return ctrl.Result{RequeueAfter: time.Hour}, nil })
		// The first reconcile has not run yet, and so has set no timer.
		kcmtest.Requeue(f.user, f.env)
		f.wantRuns(2)
		f.settle()
		f.wantRuns(2)
		kcmtest.Requeue(f.user, f.env)
		f.wantPassing()
		f.wantRuns(3)
	})
}

func TestALongBackOffIsCutShort(t *testing.T) {
	f := newFixture(t)
	f.build = func(b *builder.Builder) {
		b.WithOptions(controller.Options{
			RateLimiter: workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](time.Hour, time.Hour),
			NewQueue: func(_ string, limiter workqueue.TypedRateLimiter[reconcile.Request]) workqueue.TypedRateLimitingInterface[reconcile.Request] {
				return workqueue.NewTypedRateLimitingQueue(limiter)
			},
		})
	}
	f.start(once(func(p pass) error {
		if p.n < 4 {
			return errors.New("not yet")
		}
		return p.addChild()
	}))
	f.settle()
	f.WantPresent(f.child())
}
