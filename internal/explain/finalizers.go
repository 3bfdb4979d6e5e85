package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	maxDenials = 3

	claimProtection  = "kubernetes.io/pvc-protection"
	volumeProtection = "kubernetes.io/pv-protection"
)

// finalizerControllers has the controller that removes each built-in finalizer.
var finalizerControllers = map[string]string{
	claimProtection:                            controllers.PVCProtection,
	volumeProtection:                           controllers.PVProtection,
	"kubernetes.io/vac-protection":             controllers.VACProtection,
	"kubernetes.io/pv-controller":              controllers.VolumeBinder,
	"batch.kubernetes.io/job-tracking":         "job-controller",
	"networking.k8s.io/service-cidr-finalizer": "service-cidr-controller",
	"resource.kubernetes.io/delete-protection": "resourceclaim-controller",
	"scheduling.k8s.io/podgroup-protection":    "podgroup-protection-controller",
}

func (e *explainer) explainTerminating(ctx context.Context, o kube.Object) {
	for _, finalizer := range o.Finalizers {
		e.explainFinalizer(ctx, o, finalizer)
	}
	// Skip the dry run for an owner that only waits for its dependents. Nothing is updating it yet,
	// and a dry run for each owner in a long chain would use up the time.
	if waits := slices.Equal(o.Finalizers, []string{metav1.FinalizerDeleteDependents}) && len(e.blockers(ctx, o, false)) > 0; len(o.Finalizers) > 0 && !waits {
		e.refusesUpdate(ctx, e.remover(o.Finalizers[0]), o, "removing a finalizer", o.Finalizers[1:])
	}
	switch {
	case o.IsPod():
		e.explainPod(ctx, o)
	case o.Kind.Is("namespaces"):
		e.explainNamespace(ctx, o)
	}
}

func (e *explainer) explainFinalizer(ctx context.Context, o kube.Object, finalizer string) {
	remains := fmt.Sprintf("finalizer %q remains", finalizer)
	controller, builtIn := finalizerControllers[finalizer]
	switch {
	case kube.IsCollectorFinalizer(finalizer):
		e.explainDependents(ctx, o, finalizer, remains)
	case finalizer == apiextensionsv1.CustomResourceCleanupFinalizer:
		e.say(o, remains+" until all its objects are gone")
		instances := listWithinPatience(ctx, e.Client, slices.DeleteFunc(slices.Clone(e.api.Kinds), func(kind kube.Kind) bool { return !kind.Is(o.Name) }), "")
		for _, instance := range instances.Objects {
			e.explain(ctx, instance)
		}
		e.sayUnlisted(ctx, instances.Failed)
	case !builtIn:
		e.explainForeignFinalizer(o, remains)
	case !e.Status(controller).Works():
		e.say(o, fmt.Sprintf("%s, and %s %s", remains, controller, e.Status(controller)))
	case finalizer == claimProtection && e.claimInUse(ctx, o):
	case finalizer == volumeProtection && e.volumeBound(ctx, o):
	default:
		e.say(o, fmt.Sprintf("%s until %s finds it unused", remains, controller))
	}
}

// explainForeignFinalizer is for a finalizer that no built-in controller removes.
func (e *explainer) explainForeignFinalizer(o kube.Object, remains string) {
	created, deleted := e.Record.Lifetime(o)
	denials := e.Denials.BearingOn(o, created, deleted)
	if last := e.Operator.LastReconcile(o); last != "" || len(denials) == 0 {
		e.say(o, remains+"; "+cmp.Or(last, neverReconciled))
	}
	// The latest denials are the likeliest to come from the controller's clean-up.
	for _, denial := range denials[max(0, len(denials)-maxDenials):] {
		e.say(o, fmt.Sprintf("%s, and RBAC refuses what may be its controller: %s", remains, denial))
	}
}

// blockers returns the dependents that an owner waits for.
func (e *explainer) blockers(ctx context.Context, owner kube.Object, orphaning bool) []kube.Object {
	e.list(ctx, owner.Namespace)
	return kube.Filter(e.owned[owner.Namespace][owner.UID], func(o kube.Object) bool {
		return orphaning || slices.ContainsFunc(o.OwnerReferences, func(reference metav1.OwnerReference) bool {
			return reference.UID == owner.UID && ptr.Deref(reference.BlockOwnerDeletion, false)
		})
	})
}

func (e *explainer) explainDependents(ctx context.Context, owner kube.Object, finalizer, remains string) {
	if e.collectorTrouble(owner, remains) {
		return
	}
	orphaning := finalizer == metav1.FinalizerOrphanDependents
	dependents := e.blockers(ctx, owner, orphaning)
	if len(dependents) == 0 {
		e.say(owner, remains+", though no dependent holds it now; is an operator re-creating them as they go?")
		e.unlistable(ctx, owner.Namespace)
	}
	for _, dependent := range dependents {
		link := fmt.Sprintf("%s, blocked by its dependent %s", remains, dependent)
		if orphaning {
			link = fmt.Sprintf("%s until its dependent %s is released", remains, dependent)
		} else if dependent.CreationTimestamp.After(owner.DeletionTimestamp.Time) {
			link += ", which was re-created after the deletion began; an operator must not create children for an owner that has a deletionTimestamp"
		}
		omitted := e.follow(owner, link, dependent, func() {
			switch {
			case dependent.Terminating() && !orphaning:
				e.explainTerminating(ctx, dependent)
			case orphaning && e.refusesUpdate(ctx, e.Collector, dependent, "updating it", dependent.Finalizers):
			case !orphaning && e.refusesDelete(ctx, e.Collector, dependent):
			default:
				e.say(dependent, "the garbage collector has not got to it yet")
			}
		})
		if omitted && !orphaning {
			e.countBlockers(ctx, dependent)
		}
	}
}

// countBlockers counts, as omitted too, the objects that an omitted object waits for, at any depth.
func (e *explainer) countBlockers(ctx context.Context, o kube.Object) {
	for _, dependent := range e.blockers(ctx, o, false) {
		if !e.visited.Has(dependent.UID) {
			e.visit(dependent)
			e.countBlockers(ctx, dependent)
		}
	}
}

// claimInUse reports whether a scheduled pod uses a claim. If so, it adds that to the explanation.
func (e *explainer) claimInUse(ctx context.Context, claim kube.Object) bool {
	pods, err := e.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return false
	}
	var users []kube.Object
	var names []string
	for _, pod := range pods.Items {
		mounts := slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return kubelet.ClaimOf(&pod, v) == claim.Name })
		if mounts && pod.Spec.NodeName != "" {
			users, names = append(users, kube.Object{Kind: kube.PodKind(), ObjectMeta: pod.ObjectMeta}), append(names, "Pod "+pod.Name)
		}
	}
	if len(users) > 0 {
		e.say(claim, "in use by "+strings.Join(names, ", "))
	}
	for _, user := range users {
		e.explain(ctx, user)
	}
	return len(users) > 0
}

// volumeBound reports whether a volume is bound to a claim. If so, it adds that to the explanation.
func (e *explainer) volumeBound(ctx context.Context, o kube.Object) bool {
	volume, err := e.Client.CoreV1().PersistentVolumes().Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil || volume.Status.Phase != corev1.VolumeBound || volume.Spec.ClaimRef == nil {
		return false
	}
	ref := volume.Spec.ClaimRef
	e.say(o, "bound to PersistentVolumeClaim "+kube.QualifiedName(ref.Namespace, ref.Name))
	if claim, exists, _ := e.Client.Get(ctx, kube.Core("PersistentVolumeClaim", true), ref.Namespace, ref.Name, ref.UID); exists {
		e.explain(ctx, claim)
	}
	return true
}
