package kcmtest_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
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
	// The recorder then pauses between its requests.
	f.config = rest.CopyConfig(f.env.Config)
	f.config.QPS, f.config.Burst = 10, 1
	var events record.EventRecorder
	mgr := f.run(once(func(p pass) error {
		for range 8 {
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
	if len(written.Items) != 1 || written.Items[0].Count != 8 {
		t.Errorf("got the Events %v, want one with a count of 8", written.Items)
	}
	kit.Must(t, mgr.GetClient().Get(t.Context(), client.ObjectKeyFromObject(f.child()), f.child()))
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

func TestASlowReconcileAfterQuickOnesIsNeitherALoopNorAFailure(t *testing.T) {
	f := newFixture(t)
	f.start(once(func(p pass) error {
		switch {
		case p.n < 12:
			return p.set("step", int(p.n))
		case p.n < 14:
			return errors.New("not yet")
		case p.n == 14:
			time.Sleep(6 * time.Second)
		}
		return p.set("done", 1)
	}))
	f.settle()
	f.wantData("done", "1")
}

func TestSettleWaitsForTheEventsOfAnObjectThatHasComeAndGone(t *testing.T) {
	f := newFixture(t)
	var handled atomic.Int32
	f.build = func(b *builder.Builder) {
		b.Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
			if o.GetNamespace() == f.ns {
				time.Sleep(time.Second)
				handled.Add(1)
			}
			return nil
		}))
	}
	f.run(once(pass.addChild))
	f.settle()
	f.Remove(f.Add(f.child()))
	f.settle()
	if got := handled.Load(); got != 2 {
		t.Errorf("the handler has had %d events, want 2", got)
	}
}
