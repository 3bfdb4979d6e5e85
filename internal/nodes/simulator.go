package nodes

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/workqueue"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	workers = 8

	firstRetry = 2 * time.Millisecond
	// LongestRetry is short, because the suite may be just about to serve a webhook that fails now.
	LongestRetry = 500 * time.Millisecond
	// quietRetries is how many times a task may fail before an Event reports the failure.
	quietRetries = 3
)

// The kinds of a task.
const (
	podKind       = "Pod"
	nodeKind      = "Node"
	namespaceKind = "Namespace"
	claimKind     = "PersistentVolumeClaim"
	volumeKind    = "PersistentVolume"
	serviceKind   = "Service"
	// boundKind is a claim a while after it was bound.
	boundKind = "the bound PersistentVolumeClaim"
	// loansKind has one task, with no name.
	loansKind = "the nodes' extended resources"
)

// A task is an object to bring up to date.
type task struct{ kind, namespace, name string }

func taskFor(kind string, object metav1.Object) task {
	return task{kind: kind, namespace: object.GetNamespace(), name: object.GetName()}
}

// A simulator does for a cluster what its nodes and its cloud would.
type simulator struct {
	client *kube.Client
	// count is how many nodes it registers itself.
	count int
	// version is the API server's version, which the kubelets report as their own.
	version string
	minor   uint
	// features are what the kubelets declare.
	features  []string
	addresses *addresses
	scheduler *supervisor.Component
	timeout   time.Duration

	pods       mirror[*corev1.Pod]
	nodes      mirror[*corev1.Node]
	namespaces mirror[*metav1.PartialObjectMetadata]
	claims     mirror[*corev1.PersistentVolumeClaim]
	volumes    mirror[*corev1.PersistentVolume]
	classes    mirror[*storagev1.StorageClass]
	services   mirror[*corev1.Service]
	// borrowers holds the pods that need a loan.
	borrowers mirror[*corev1.Pod]

	watches    []*watch
	states     states
	mounts     mounts
	awaited    awaited
	countdowns countdowns

	// queue stands in front of ready, from which the workers take their tasks.
	queue   track.Queue[task]
	ready   workqueue.TypedInterface[task]
	backOff workqueue.TypedRateLimiter[task]
	stop    context.CancelFunc
	running sync.WaitGroup
}

func startSimulator(ctx context.Context, o Options) (*simulator, error) {
	info, err := o.Client.Version(ctx)
	if err != nil {
		return nil, err
	}
	s := &simulator{
		client: o.Client, count: o.Count, addresses: newAddresses(o.Server.IPFamilies()), timeout: o.Timeout,
		version: info.GitVersion, minor: o.Server.Minor(info.GitVersion), features: o.Server.NodeFeatures(info.GitVersion),
	}
	if err := errors.Join(s.Restore(ctx), s.addresses.reserveTaken(ctx, o.Client)); err != nil {
		return nil, err
	}
	s.scheduler, err = startScheduler(o, s.lend)
	if err != nil {
		return nil, err
	}
	lifetime, stop := context.WithCancel(context.Background())
	s.stop = stop
	s.ready = workqueue.NewTyped[task]()
	s.queue.Push = func(t task, _ *int) { s.ready.Add(t) }
	s.backOff = workqueue.NewTypedItemExponentialFailureRateLimiter[task](firstRetry, LongestRetry)
	s.startWatches(lifetime)
	for range workers {
		s.background(func() {
			for s.work(lifetime) {
			}
		})
	}
	return s, nil
}

func (s *simulator) Stop() error {
	s.stop()
	s.queue.Stop()
	s.ready.ShutDown()
	s.running.Wait()
	return s.scheduler.Stop()
}

func (s *simulator) background(run func()) {
	s.running.Add(1)
	go func() {
		defer s.running.Done()
		run()
	}()
}

func (s *simulator) enqueue(kind string, object metav1.Object) {
	s.queue.Add(taskFor(kind, object), nil)
}

// lookAgain comes back to an object that waits for something which no watch shows.
func (s *simulator) lookAgain(kind string, object metav1.Object) {
	s.queue.AddAfter(taskFor(kind, object), LongestRetry, true, nil)
}

// work does one task, and reports whether there may be more.
func (s *simulator) work(ctx context.Context) bool {
	t, over := s.ready.Get()
	if over {
		return false
	}
	defer s.ready.Done(t)
	s.queue.Begin(t)
	defer s.queue.End(t)
	switch t.kind {
	case podKind:
		attempt(ctx, s, t, &s.pods, s.tendPod)
	case nodeKind:
		attempt(ctx, s, t, &s.nodes, s.syncNode)
	case namespaceKind:
		attempt(ctx, s, t, &s.namespaces, s.checkNamespace)
	case claimKind:
		attempt(ctx, s, t, &s.claims, s.syncClaim)
	case boundKind:
		attempt(ctx, s, t, &s.claims, s.remindScheduler)
	case volumeKind:
		attempt(ctx, s, t, &s.volumes, s.reclaim)
	case serviceKind:
		attempt(ctx, s, t, &s.services, s.syncService)
	case loansKind:
		s.retryIf(t, s.checkLoans(ctx))
	}
	return ctx.Err() == nil
}

// attempt runs a task, and requeues it if it fails. A lasting failure is recorded as an Event,
// where package explain finds it.
func attempt[T metav1.Object](ctx context.Context, s *simulator, t task, from *mirror[T], sync func(context.Context, T) error) {
	object, exists := from.get(t.namespace, t.name)
	if !exists {
		s.backOff.Forget(t)
		return
	}
	err := sync(ctx, object)
	if err != nil && s.backOff.NumRequeues(t) >= quietRetries && !lostRace(err) && !kube.Unreachable(err) {
		s.warnOfFailure(ctx, t.kind, object, err)
	}
	s.retryIf(t, err)
}

func (s *simulator) retryIf(t task, err error) {
	if err == nil {
		s.backOff.Forget(t)
		return
	}
	s.queue.AddAfter(t, s.backOff.When(t), true, nil)
}

// lostRace reports whether a write failed only because somebody else was quicker.
func lostRace(err error) bool {
	return apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
}

func now() metav1.Time { return metav1.Now().Rfc3339Copy() }
