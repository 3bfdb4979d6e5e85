package explain

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

// cause returns why s is not ready: its verdict, and what the rest of the
// cluster has to do with it.
func (d *diagnosis) cause(ctx context.Context, s subject, v verdict) string {
	var detail string
	switch {
	case s.Terminating():
	case s.IsPod():
		return v.lack + d.podCause(ctx, s)
	case v.final && !v.curable:
	case v.untended:
		detail = cmp.Or(d.Operator.LastReconcile(s.Object), neverReconciled)
	case s.Kind.IsWorkload():
		detail = d.workloadCause(ctx, s)
	case s.Kind.Is("persistentvolumeclaims"):
		detail = d.claimCause(ctx, s)
	case s.Kind.Is("services"):
		detail = d.serviceCause(ctx, s)
	default:
		detail = d.Operator.LastReconcile(s.Object)
	}
	return withDetail(v.lack, detail)
}

func withDetail(text, detail string) string {
	if detail == "" {
		return text
	}
	return text + "; " + detail
}

// idleController says which of an object's controllers is not at work, or returns "".
func (d *diagnosis) idleController(preset string, names ...string) string {
	for _, name := range names {
		switch status := d.Status(name); {
		case status.State == controllers.Off && !d.Nodes:
			return fmt.Sprintf("its controller is off, so %s, or write its status, or add +%s to KCM_CONTROLLERS", cure.AddNodes, preset)
		case !status.Works():
			return name + " " + status.String()
		}
	}
	return ""
}

func workloadControllers(kind kube.Kind) []string {
	names := []string{strings.ToLower(kind.Name) + "-controller"}
	if kind.Is("deployments.apps") {
		names = append(names, "replicaset-controller")
	}
	return names
}

func (d *diagnosis) workloadCause(ctx context.Context, s subject) string {
	if failure := s.condition(metav1.ConditionTrue, "ReplicaFailure"); failure != "" {
		return failure
	} else if idle := d.idleController("workloads", workloadControllers(s.Kind)...); idle != "" {
		return idle
	}
	// When quota or admission refuses a pod, kinds that have no ReplicaFailure condition report
	// that only in an Event.
	r, wanted := rolloutOf(s)
	short, running := r.Status.Replicas < wanted, false
	if s.Kind.Is("jobs.batch") {
		status := decode[batchv1.Job](s).Status
		short, running = status.Active == 0, ptr.Deref(status.Ready, 0) > 0
	}
	switch {
	case short:
		return d.lastWarning(ctx, s)
	case running && d.Nodes:
		return "its pods run until they are told to exit; " + cure.ExitPods
	default:
		return ""
	}
}

func (d *diagnosis) claimCause(ctx context.Context, s subject) string {
	idle := d.idleController("storage", controllers.VolumeBinder)
	// A binder that is about to run is to blame only if nothing else is.
	if idle != "" && !d.Status(controllers.VolumeBinder).Runs() {
		return idle
	}
	return cmp.Or(d.provisionerCause(ctx, s), idle)
}

func (d *diagnosis) provisionerCause(ctx context.Context, s subject) string {
	claim := decode[corev1.PersistentVolumeClaim](s)
	name := volumes.ClassOf(claim)
	class, err := d.Client.StorageV1().StorageClasses().Get(ctx, name, metav1.GetOptions{})
	switch {
	case claim.Spec.VolumeName != "" && claim.Status.Phase != corev1.ClaimBound:
		return withDetail(fmt.Sprintf("it waits for the PersistentVolume %q", claim.Spec.VolumeName), d.lastWarning(ctx, s))
	case name == "" && !d.Nodes && !d.Foreign:
		return "it has no StorageClass, and no volume matches it; " + cure.AddNodes + " for a default class"
	case name == "":
		return "it has no StorageClass, and no volume matches it"
	case apierrors.IsNotFound(err):
		return fmt.Sprintf("its StorageClass %q does not exist", name) + d.ifOurs("; create it with the provisioner "+volumes.Provisioner)
	case err != nil:
		return d.lastWarning(ctx, s)
	case !d.Foreign && class.Provisioner != volumes.Provisioner:
		return fmt.Sprintf("its StorageClass %q has the provisioner %s, and only %s is simulated", name, class.Provisioner, volumes.Provisioner)
	case !d.Foreign && !d.Nodes:
		return "nothing provisions volumes; " + cure.AddNodes
	case ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer && claim.Annotations[volumes.NodeAnnotation] == "":
		return fmt.Sprintf("its StorageClass %q binds only once a pod that uses the claim is scheduled", name)
	default:
		return cmp.Or(d.heldVolumeCause(ctx, claim), s.condition(metav1.ConditionTrue, string(corev1.PersistentVolumeClaimFileSystemResizePending)), d.lastWarning(ctx, s))
	}
}

// heldVolumeCause returns how the test itself keeps a claim from being ready, or "".
func (d *diagnosis) heldVolumeCause(ctx context.Context, claim *corev1.PersistentVolumeClaim) string {
	// A state that cannot be read has a Warning Event of its own.
	state, _ := volumes.ParseState(claim.Annotations[volumes.StateAnnotation])
	whose := "its"
	if state == "" {
		state, _ = volumes.ParseState(d.namespaceAnnotation(ctx, claim.Namespace, volumes.StateAnnotation))
		whose = "its namespace's"
	}
	holds := state.StopsProvisioning() && claim.Spec.VolumeName == "" || state.StopsGrowth() && volumes.Growing(claim)
	if !d.Nodes || !holds {
		return ""
	}
	return fmt.Sprintf("held in the state %s by %s annotation %s; set that to %s", state, whose, volumes.StateAnnotation, volumes.Ready)
}

func (d *diagnosis) ifOurs(text string) string {
	if d.Foreign {
		return ""
	}
	return text
}

func (d *diagnosis) serviceCause(ctx context.Context, s subject) string {
	service := decode[corev1.Service](s)
	unaddressed := judge(s).lack != ""
	switch {
	case unaddressed && service.Spec.LoadBalancerClass != nil:
		return fmt.Sprintf("is the controller of its loadBalancerClass %q running?", *service.Spec.LoadBalancerClass)
	case unaddressed && !d.Nodes && !d.Foreign:
		return cure.AddNodes + ", or write its status"
	case unaddressed:
		return d.lastWarning(ctx, s)
	case d.Status(controllers.EndpointSlice).State == controllers.Off && !d.Nodes:
		return "the EndpointSlice controller is off; " + cure.AddNodes
	case len(d.selectedPods(ctx, service)) == 0:
		return fmt.Sprintf("no pod matches its selector %s", labels.Set(service.Spec.Selector))
	case !d.Status(controllers.EndpointSlice).Works():
		return controllers.EndpointSlice + " " + d.Status(controllers.EndpointSlice).String()
	default:
		return ""
	}
}

func (d *diagnosis) selectedPods(ctx context.Context, service *corev1.Service) (pods []kube.Object) {
	all := d.all(ctx, kube.PodKind(), service.Namespace)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if len(service.Spec.Selector) > 0 && labels.SelectorFromSet(service.Spec.Selector).Matches(labels.Set(all[name].Labels)) {
			pods = append(pods, all[name].Object)
		}
	}
	return pods
}

// lastWarning returns an object's latest Warning Event, or "".
func (d *diagnosis) lastWarning(ctx context.Context, s subject) (last string) {
	var newest uint64
	for _, item := range d.all(ctx, kube.Core("Event", true), s.Namespace) {
		field := func(path ...string) string {
			text, _, _ := unstructured.NestedString(item.content.Object, path...)
			return text
		}
		version, _ := strconv.ParseUint(item.ResourceVersion, 10, 64)
		if field("involvedObject", "uid") == string(s.UID) && field("type") == corev1.EventTypeWarning && version >= newest {
			last, newest = field("reason")+": "+field("message"), version
		}
	}
	return last
}
