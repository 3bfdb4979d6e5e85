package activity

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	// slack allows for a timer going off late.
	slack = 25 * time.Millisecond
	// firstBackOff is how long most controllers wait after a failure. It doubles with each in a row.
	firstBackOff = 5 * time.Millisecond
	// slowBackOff replaces it in the Job and EndpointSlice controllers.
	slowBackOff = time.Second
	// longestPassDelay is how long the namespace controller leaves a namespace whose pods have the
	// default grace period.
	longestPassDelay = 17 * time.Second
)

// A timer is a span of time within which some part of the cluster may wake up and change something.
type timer struct {
	what        string
	from, until time.Time
}

func (l *look) add(what string, from, until time.Time) {
	l.timers = append(l.timers, timer{what: what, from: from, until: until.Add(slack)})
}

// addAfterChange adds a timer that a controller may have set on seeing one of the kinds change. It
// counts changes in a namespace, and to cluster-scoped objects.
func (l *look) addAfterChange(what string, delay time.Duration, namespace string, resources ...string) {
	for _, last := range l.before.changes {
		if (last.ref.Namespace == namespace || last.ref.Namespace == "") && last.isTo(resources...) {
			l.add(what, l.began, last.rested.Add(delay))
		}
	}
}

// changedLately reports whether a timer for a change to one of the kinds could still be running.
func (l *look) changedLately(resources ...string) bool {
	return slices.ContainsFunc(l.before.changes, func(last change) bool {
		return l.began.Sub(last.rested) < Horizon && last.isTo(resources...)
	})
}

// waiting checks that no timer is about to go off.
func (l *look) waiting(ctx context.Context) (string, error) {
	// The cluster may just have been found at rest, which brings some timers forward.
	l.before.changes = l.tally().changes
	finders := []func(context.Context) error{
		l.findRetries, l.findNewKinds, l.findNamespaces, l.findPods, l.findClaims, l.findEndpoints,
		l.findJobs, l.findCronJobs, l.findProgressDeadlines, l.findUnavailable,
	}
	for _, find := range finders {
		if err := find(ctx); err != nil {
			return "", err
		}
		for _, t := range l.timers {
			if l.began.Before(t.until) && time.Until(t.from) < Horizon {
				return t.what, nil
			}
		}
	}
	return "", nil
}

// findRetries adds the controllers' back-offs. A controller also backs off, without a request, when it
// finds that its cache lacks its own last write.
func (l *look) findRetries(context.Context) error {
	for _, last := range l.before.changes {
		if last.byController {
			l.add("the cluster is still reacting to "+last.String(), l.began, last.rested.Add(firstBackOff))
		}
	}
	for _, last := range l.before.failures {
		backOff := firstBackOff
		if last.user == jobController || last.user == controllers.EndpointSlice {
			backOff = slowBackOff
		}
		const enoughDoublings = 20
		due := last.at.Add(backOff << min(last.count-1, enoughDoublings))
		l.add(last.String()+" has failed, and is about to be retried", due, due)
	}
	return nil
}

// findNewKinds gives kcmenv time to establish a CRD, and to restart the garbage collector for it.
func (l *look) findNewKinds(context.Context) error {
	for _, last := range l.before.changes {
		if last.ref.Is(kube.CRDResource) {
			l.add("the cluster is still reacting to "+last.String(), l.began, last.at.Add(reactionTime))
		}
	}
	return nil
}

// findNamespaces adds the namespace controller's next pass over each terminating namespace. That is
// five seconds away at first, so kcmenv does the controller's work meanwhile.
func (l *look) findNamespaces(ctx context.Context) error {
	runs := l.Status(controllers.Namespace).Runs()
	if !runs && !l.FastNamespaces {
		return nil
	}
	for name, d := range l.requests.terminating(l.covers) {
		namespace, err := l.Client.CoreV1().Namespaces().Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) {
			continue
		}
		if err != nil {
			return err
		}
		if namespace.DeletionTimestamp == nil || !slices.Contains(namespace.Spec.Finalizers, corev1.FinalizerKubernetes) {
			continue
		}
		if !d.hastened {
			l.Hasten(kube.Object{Kind: kube.NamespaceKind(), ObjectMeta: namespace.ObjectMeta})
		}
		delay := crowdedTime
		if runs {
			delay = longestPassDelay
		}
		l.add(fmt.Sprintf("namespace %q is being emptied", name), l.began, d.pending.Add(delay))
	}
	return nil
}

// findPods adds the scheduler's timers. It checks a pod's new volumes once a second, and as often
// looks for pods whose back-off is over.
func (l *look) findPods(ctx context.Context) error {
	causes := []string{
		"pods", "nodes", "persistentvolumeclaims", "persistentvolumes", "storageclasses.storage.k8s.io", "resourceclaims.resource.k8s.io",
	}
	schedules := l.Status(binaries.Scheduler).Runs()
	if !schedules && !l.FinishPods || !l.changedLately(causes...) {
		return nil
	}
	pods, err := covered[*corev1.Pod](ctx, l, "pods", l.Client.CoreV1().Pods(""))
	for _, pod := range pods {
		o := kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta}
		switch {
		case l.FinishPods && o.InGracePeriod():
			l.addAfterChange(o.String()+" is about to be removed", reactionTime, pod.Namespace, "pods")
		case schedules && pod.Spec.NodeName == "" && pod.Spec.SchedulerName == corev1.DefaultSchedulerName && len(pod.Spec.SchedulingGates) == 0:
			l.addAfterChange("the scheduler may try "+o.String()+" again", flags.SchedulerBackOff+time.Second, pod.Namespace, causes...)
		}
	}
	return err
}

// findClaims adds the volume binder's next look at all claims and volumes.
func (l *look) findClaims(ctx context.Context) error {
	causes := []string{"persistentvolumeclaims", "persistentvolumes", "storageclasses.storage.k8s.io"}
	if !l.Status(controllers.VolumeBinder).Runs() || !l.changedLately(causes...) {
		return nil
	}
	claims, err := covered[*corev1.PersistentVolumeClaim](ctx, l, "persistentvolumeclaims", l.Client.CoreV1().PersistentVolumeClaims(""))
	if err != nil {
		return err
	}
	for _, claim := range claims {
		if claim.Status.Phase != corev1.ClaimBound {
			l.addAfterChange(named("PersistentVolumeClaim", claim)+" may yet be bound", flags.BinderPeriod, claim.Namespace, causes...)
		}
	}
	volumes, err := covered[*corev1.PersistentVolume](ctx, l, "persistentvolumes", l.Client.CoreV1().PersistentVolumes())
	for _, volume := range volumes {
		ref := volume.Spec.ClaimRef
		if ref == nil || !l.covers(ref.Namespace) {
			continue
		}
		if !slices.ContainsFunc(claims, func(claim *corev1.PersistentVolumeClaim) bool { return claim.UID == ref.UID }) && volume.Status.Phase == corev1.VolumeBound {
			l.addAfterChange(named("PersistentVolume", volume)+" is about to be released", flags.BinderPeriod, ref.Namespace, causes...)
		}
	}
	return err
}

func named(kind string, object metav1.Object) string {
	return kind + " " + kube.QualifiedName(object.GetNamespace(), object.GetName())
}

// covered returns the objects of a kind that are within the look's scope.
func covered[T metav1.Object, L kube.List](ctx context.Context, l *look, resource string, source kube.Source[L]) (objects []T, _ error) {
	if !l.requests.everWritten(resource) {
		return nil, nil
	}
	list, err := source.List(ctx, track.FromCache())
	if err != nil {
		return nil, fmt.Errorf("list %s: %w", resource, err)
	}
	err = meta.EachListItem(list, func(item runtime.Object) error {
		if object, ok := item.(T); ok && l.covers(object.GetNamespace()) {
			objects = append(objects, object)
		}
		return nil
	})
	return objects, err
}
