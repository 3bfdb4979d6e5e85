package operator

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// syncPoll is how often client-go checks whether an informer has synced.
const syncPoll = 100 * time.Millisecond

// An informer is one of a manager's, and knows what each of its handlers has seen.
type informer struct {
	cache.SharedIndexInformer
	manager  *Manager
	made     time.Time
	kind     kube.Kind
	source   cache.ListerWatcherWithContext
	identify func(cache.ResourceEventHandler) Handling

	handlers map[cache.ResourceEventHandlerRegistration]*watchedHandler
	// watching is set once a watch has been opened. err is that of the last list or watch.
	watching bool
	err      error
}

// NewInformer returns the informer that build makes of a source, in such a way that it is watched.
func (m *Manager) NewInformer(
	kind kube.Kind, source cache.ListerWatcher,
	build func(cache.ListerWatcher) cache.SharedIndexInformer, identify func(cache.ResourceEventHandler) Handling,
) cache.SharedIndexInformer {
	i := &informer{
		manager: m, made: time.Now(), kind: kind, source: cache.ToListerWatcherWithContext(source), identify: identify,
		handlers: map[cache.ResourceEventHandlerRegistration]*watchedHandler{},
	}
	i.SharedIndexInformer = build(&cache.ListWatch{ListWithContextFunc: i.list, WatchFuncWithContext: i.watch})
	// This handler also shows that the store is current, where the informer only serves reads.
	_, _ = i.AddEventHandler(changeNoter{i}) // That fails only once an informer has stopped.
	m.operator.locked(func() { m.informers = append(m.informers, i) })
	return i
}

func (i *informer) HasSynced() bool { return syncsSoon(i.SharedIndexInformer.HasSynced, i.made) }

// syncsSoon waits a little for a new informer or handler, which usually syncs within milliseconds. Whoever
// asks would otherwise sleep for syncPoll before asking again, and that would be most of a manager's start.
func syncsSoon(synced cache.InformerSynced, made time.Time) bool {
	for !synced() {
		if time.Since(made) > syncPoll {
			return false
		}
		time.Sleep(time.Millisecond)
	}
	return true
}

func (i *informer) list(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
	list, err := i.source.ListWithContext(asInformer(ctx), options)
	if err != nil {
		i.manager.operator.locked(func() { i.err = err })
	}
	return list, err
}

func (i *informer) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	events, err := i.source.WatchWithContext(asInformer(ctx), options)
	i.manager.operator.locked(func() { i.watching, i.err = err == nil, err })
	return events, err
}

// Lagging says which handler of the managers has not seen what the API server's cache holds, or
// returns "" if all have.
func (o *Operator) Lagging(ctx context.Context, managers []*Manager, covers scope.Func) string {
	return firstLag(ctx, o.informersOf(managers), covers)
}

func firstLag(ctx context.Context, informers []*informer, covers scope.Func) string {
	lags := make([]string, len(informers))
	var group errgroup.Group
	for n, i := range informers {
		group.Go(func() error {
			lags[n] = i.lagging(ctx, covers)
			return nil
		})
	}
	_ = group.Wait() // The results are in lags.
	return slices.Max(append(lags, ""))
}

func (o *Operator) informersOf(managers []*Manager) (informers []*informer) {
	o.locked(func() {
		for _, m := range managers {
			informers = append(informers, m.informers...)
		}
	})
	return slices.DeleteFunc(informers, (*informer).IsStopped)
}

func (i *informer) String() string {
	return "the operator's informer of " + i.kind.GroupResource().String()
}

// mayFail reports whether an informer fails because its CRD has been deleted, or as a test expects.
func (i *informer) mayFail(failure error) bool {
	return apierrors.IsNotFound(failure) || i.manager.operator.Excuse("", failure.Error())
}

func (i *informer) lagging(ctx context.Context, covers scope.Func) string {
	var watching bool
	var failure error
	var handlers []*watchedHandler
	i.manager.operator.locked(func() {
		watching, failure = i.watching, i.err
		handlers = slices.Collect(maps.Values(i.handlers))
	})
	name := i.String()
	switch {
	case failure != nil && i.mayFail(failure):
		return ""
	case failure != nil:
		return fmt.Sprintf("%s fails: %s", name, oneLine(failure.Error()))
	case !watching:
		return name + " has not begun to watch"
	}
	list, err := i.source.ListWithContext(asInformer(ctx), track.FromCache())
	var listed track.Versions
	if err == nil {
		listed, err = track.VersionsOf(list)
	}
	if err != nil {
		return fmt.Sprintf("%s cannot be checked: %s", name, oneLine(err.Error()))
	}
	for _, handler := range handlers {
		if slices.ContainsFunc(i.unseenDeletions(handler), covers) {
			return "a handler of " + name + " has not seen a deletion"
		}
		for _, missed := range handler.seen.Missed(listed) {
			if covers(scope.Home(missed.Namespace, missed.Name)) {
				return fmt.Sprintf("%s, or one of its handlers, has not seen the last change to %s", name, kube.QualifiedName(missed.Namespace, missed.Name))
			}
		}
	}
	return ""
}

// FailingInformer returns why one of the managers' informers does not work, or nil. It asks again,
// because an informer backs off for up to a minute, and the cause may have gone meanwhile.
func (o *Operator) FailingInformer(ctx context.Context, managers []*Manager) error {
	var failures []error
	for _, i := range o.informersOf(managers) {
		var failure error
		o.locked(func() { failure = i.err })
		if failure == nil || i.mayFail(failure) {
			continue
		}
		_, listErr := i.source.ListWithContext(asInformer(ctx), metav1.ListOptions{Limit: 1})
		events, watchErr := i.source.WatchWithContext(asInformer(ctx), metav1.ListOptions{})
		if watchErr == nil {
			events.Stop()
		}
		if err := cmp.Or(listErr, watchErr); err != nil {
			failures = append(failures, fmt.Errorf("%s fails: %w", i, printable.Error(err)))
		}
	}
	return errors.Join(failures...)
}
