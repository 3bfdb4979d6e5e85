package kcmtest_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/tools/record"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// withEachQueue runs a test with client-go's queue, and with controller-runtime's priority queue.
func withEachQueue(t *testing.T, test func(*fixture)) {
	t.Parallel()
	for name, priorities := range map[string]bool{"plain": false, "priority": true} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.options.Controller.UsePriorityQueue = ptr.To(priorities)
			test(f)
		})
	}
}

// ignoreUpdates leaves only timers to run a reconciler again.
func ignoreUpdates(b *builder.Builder) { b.WithEventFilter(predicate.GenerationChangedPredicate{}) }

func TestSettleWaitsForASlowHandlerAndASlowReconcile(t *testing.T) {
	withEachQueue(t, func(f *fixture) {
		f.build = func(b *builder.Builder) {
			b.WithEventFilter(predicate.NewPredicateFuncs(func(o client.Object) bool {
				if o.GetNamespace() == f.ns {
					time.Sleep(700 * time.Millisecond)
				}
				return true
			}))
		}
		f.start(once(func(p pass) error {
			time.Sleep(700 * time.Millisecond)
			return p.addChild()
		}))
		f.settle()
		f.WantPresent(f.child())
		f.wantRuns(1)
	})
}

func TestSettleWaitsForEventsAndForCachesThatOnlyServeReads(t *testing.T) {
	f := newFixture(t)
	var events record.EventRecorder
	mgr := f.run(once(func(p pass) error {
		for range 20 {
			events.Eventf(p.cm, corev1.EventTypeNormal, "Seen", "in reconcile %d", p.n)
		}
		return nil
	}))
	events = mgr.GetEventRecorderFor("test")
	kit.Must(t, mgr.GetClient().List(t.Context(), &corev1.SecretList{}))
	f.Add(f.it())
	f.Add(f.child())
	f.settle()
	var written corev1.EventList
	kit.Must(t, f.List(t.Context(), &written, client.InNamespace(f.ns)))
	if len(written.Items) != 1 || written.Items[0].Count != 20 {
		t.Errorf("got the Events %v, want one with a count of 20", written.Items)
	}
	kit.Must(t, mgr.GetClient().Get(t.Context(), client.ObjectKeyFromObject(f.child()), f.child()))
}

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

func TestErrorsThatARetryCuresFailNothing(t *testing.T) {
	withEachQueue(t, func(f *fixture) {
		f.start(once(func(p pass) error {
			if p.n < 6 {
				return apierrors.NewConflict(corev1.Resource("configmaps"), "it", errors.New("modified"))
			}
			return p.addChild()
		}))
		f.settle()
		f.WantPresent(f.child())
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

func TestAStableStateThatIsNotReadyIsSettled(t *testing.T) {
	f := newFixture(t)
	f.run(once(func(pass) error { return reconcile.TerminalError(errors.New("the spec is wrong")) }))
	held := f.Add(kit.Held(f.it()))
	f.Remove(held)
	f.settle()
	f.WantPresent(held)
	f.Release(held)
}

func TestWithNoManagerItSettlesTheCluster(t *testing.T) {
	f := newFixture(t)
	root := f.Add(f.it())
	last := f.Add(f.child(), f.Add(kit.ConfigMap(f.ns, "between"), root))
	// This namespace is not kcmtest's, so it is left to the namespace controller.
	plain := f.Add(kit.Namespace(f.ns[len(f.ns)-5:] + "-plain"))
	f.Add(kit.ConfigMap(plain.GetName(), "content"))
	f.Remove(root)
	f.Remove(plain)
	f.settle()
	f.WantGone(last, plain)

	watcher, err := client.NewWithWatch(f.env.Config, client.Options{})
	kit.Must(t, err)
	ctx, stop := context.WithCancel(t.Context())
	_, err = watcher.Watch(ctx, &corev1.SecretList{}, client.InNamespace(f.ns))
	kit.Must(t, err)
	f.wantUnsettled("something is watching secrets", "kcmtest.Manager")
	stop()
	f.settle()
}
