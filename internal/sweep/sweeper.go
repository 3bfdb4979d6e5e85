// Package sweep finishes deletions sooner than Kubernetes would, and resets a cluster. It
// forces deletions, so it is only for a cluster that kcmenv started.
//
// To sweep a namespace is to empty and finalize it without waiting for the namespace
// controller. To reset a cluster is to make it match a [Baseline].
package sweep

import (
	"context"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// Cluster is what a Sweeper works on.
type Cluster struct {
	Client *kube.Client
	Status func(controller string) controllers.Status
	// PodsFirst reports whether the namespace controller deletes nothing else while a pod remains.
	PodsFirst func() bool
	// HoldCollector keeps the garbage collector from acting until release is called.
	HoldCollector func() (release func(context.Context) error, _ error)
	Writes        *writes.Index
	Record        *deletions.Record
	Logger        *logging.Logger
	Nodes         Nodes
}

// Nodes are the simulated nodes.
type Nodes interface {
	// Tends reports whether a pod has a simulated kubelet.
	Tends(pod kube.Object) bool
	// Provides reports whether an object is one that Restore brings back.
	Provides(kube.Object) bool
	Restore(context.Context) error
}

// record makes a request and, if it took effect, has action added to the deletion log.
func (c Cluster) record(ctx context.Context, action deletions.Action, o kube.Object, request func(context.Context) (bool, error)) error {
	done, err := request(deletions.Announce(ctx, action))
	if done {
		action.Resource, action.Namespace, action.Name = o.Kind.GroupResource(), o.Namespace, o.Name
		c.Record.AddUnlogged(action)
	}
	return err
}

// deleteAndNote deletes an object and adds that to the deletion log, unless something else
// deleted the object first.
func (c Cluster) deleteAndNote(ctx context.Context, actor string, o kube.Object, options metav1.DeleteOptions, reason string) error {
	return c.record(ctx, deletions.Action{Actor: actor, Verb: deletions.Deleted, Reason: reason}, o, func(ctx context.Context) (bool, error) {
		return c.Client.DeleteFirst(ctx, o, options)
	})
}

// A Sweeper completes deletions in the background.
type Sweeper struct {
	Cluster
	timer      controllerTimer
	aggregated aggregatedGroups
	lifetime   context.Context //nolint:containedctx // It bounds work that outlives the call that began it.
	stop       context.CancelFunc
	running    sync.WaitGroup

	mu sync.Mutex
	// active holds the objects being worked on.
	active map[types.UID]*task
}

type task struct {
	// finishPods is set if a namespace's sweep should also complete the deletion of its pods.
	finishPods atomic.Bool
	// wake makes a waiting sweep check its namespace again.
	wake chan struct{}
}

func (t *task) awaken() {
	select {
	case t.wake <- struct{}{}:
	default:
	}
}

// New returns a Sweeper that does nothing until asked.
func New(cluster Cluster) *Sweeper {
	lifetime, stop := context.WithCancel(context.Background())
	return &Sweeper{Cluster: cluster, lifetime: lifetime, stop: stop, active: map[types.UID]*task{}}
}

// Stop ends all work, and waits for it.
func (s *Sweeper) Stop() {
	s.mu.Lock()
	s.stop()
	s.mu.Unlock()
	s.running.Wait()
}

// spawn runs work in a goroutine, unless a task with the same key is already running. It
// returns the task in either case.
func (s *Sweeper) spawn(key types.UID, work func(context.Context, *task)) *task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t, active := s.active[key]; active {
		return t
	}
	t := &task{wake: make(chan struct{}, 1)}
	if s.lifetime.Err() != nil {
		return t
	}
	s.active[key] = t
	s.running.Add(1)
	go func() {
		defer s.running.Done()
		work(s.lifetime, t)
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.active, key)
	}()
	return t
}

// watch starts watching a kind, unless it is already being watched.
func (s *Sweeper) watch(kind kube.Kind, changed func(o kube.Object, gone bool)) {
	source := s.Client.Metadata.Resource(kind.GroupVersionResource)
	s.spawn(types.UID("watch "+kind.Resource), func(ctx context.Context, _ *task) {
		kube.Follow(ctx, source, func(object *metav1.PartialObjectMetadata, gone bool) {
			changed(kube.Object{Kind: kind, ObjectMeta: object.ObjectMeta}, gone)
		}, func(error) {})
	})
}

// watchAPIServices wakes every sweep when an APIService changes, because an aggregated API
// that blocked a sweep may have become available.
func (s *Sweeper) watchAPIServices() {
	s.watch(apiServiceKind(), func(kube.Object, bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		for _, t := range s.active {
			t.awaken()
		}
	})
}

// WatchNamespaces sweeps every namespace that anybody deletes.
func (s *Sweeper) WatchNamespaces() {
	s.watch(kube.NamespaceKind(), func(namespace kube.Object, gone bool) {
		if namespace.Terminating() && !gone {
			s.sweep(namespace)
		}
	})
}

// WatchPods completes the deletion of every pod that is waiting for a kubelet and has none.
func (s *Sweeper) WatchPods() {
	s.watch(kube.PodKind(), func(pod kube.Object, gone bool) {
		if gone || !pod.InGracePeriod() {
			return
		}
		s.spawn(pod.UID, func(ctx context.Context, _ *task) {
			// Keep trying: a webhook that refuses now may be served later, and a pod loses
			// its simulated kubelet if its node is deleted.
			_ = kube.Poll(ctx, func() (bool, error) {
				return !s.Nodes.Tends(pod) && s.finishPod(ctx, pod) == nil, nil
			})
		})
	})
}

// finishPod deletes a pod with no grace period, as a kubelet does once the containers have
// stopped. Finalizers are still respected.
func (c Cluster) finishPod(ctx context.Context, pod kube.Object) error {
	return c.deleteAndNote(ctx, "FinishPodDeletion", pod, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0)},
		"no kubelet will confirm the deletion of UID "+string(pod.UID))
}

// failJobPod marks a Job's deleted pod as Failed. A Job that replaces only failed pods
// keeps its finalizer on a pod until the pod has a terminal phase.
func (c Cluster) failJobPod(ctx context.Context, o kube.Object) error {
	pods := c.Client.CoreV1().Pods(o.Namespace)
	pod, err := pods.Get(ctx, o.Name, metav1.GetOptions{})
	if err == nil && pod.UID == o.UID && !kubelet.Finished(pod) {
		pod.Status.Phase = corev1.PodFailed
		_, err = pods.UpdateStatus(ctx, pod, metav1.UpdateOptions{})
	}
	return client.IgnoreNotFound(err)
}
