package explain

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A subject is an object of any kind, with its full content and not only its metadata.
type subject struct {
	kube.Object
	content *unstructured.Unstructured
}

func subjectOf(kind kube.Kind, content *unstructured.Unstructured) subject {
	s := subject{Object: kube.Object{Kind: kind}, content: content}
	s.ObjectMeta = decode[metav1.PartialObjectMetadata](s).ObjectMeta
	return s
}

type decodable interface {
	metav1.PartialObjectMetadata | corev1.Pod | corev1.Node | corev1.Service | corev1.ResourceQuota |
		corev1.PersistentVolumeClaim | corev1.PersistentVolume | batchv1.Job | rollout
}

// decode converts a subject to T. Callers choose a type that fits its kind, so it cannot fail.
func decode[T decodable](s subject) *T {
	var typed T
	encoded, _ := s.content.MarshalJSON()
	_ = json.Unmarshal(encoded, &typed)
	return &typed
}

// condition describes the first condition that has one of the types and the given status. It
// returns "" if there is none.
func (s subject) condition(status metav1.ConditionStatus, types ...string) string {
	for _, c := range kube.Conditions(s.content) {
		if c.Status == status && slices.Contains(types, c.Type) {
			parts := slices.DeleteFunc([]string{c.Type + " is " + string(status), c.Reason, c.Message}, func(part string) bool { return part == "" })
			return strings.Join(parts, ": ")
		}
	}
	return ""
}

// A verdict is what an object's own fields say of its readiness.
type verdict struct {
	// lack says why the object is not ready, or is "" if it is ready.
	lack string
	// final is set if the object has failed, and curable if a change can still put that right.
	final, curable bool
	// onlyWith names a controller without which the object is as ready as it will ever be.
	onlyWith string
	// slight is set if the lack may well be normal, as for a kind that has no conditions. A wait
	// for the object still treats it as not ready, but a report on a whole namespace leaves it out.
	slight bool
	// untended is set if nothing shows that a controller has seen the object as it is.
	untended bool
}

func judge(s subject) verdict {
	switch kind := s.Kind; {
	case s.Terminating():
		return verdict{lack: "it is being deleted"}
	case s.IsPod():
		return judgePod(s)
	case kind.Is("jobs.batch"):
		return judgeJob(s)
	case kind.Is("cronjobs.batch"):
		return verdict{} // It has nothing to roll out.
	case kind.IsWorkload():
		return judgeRollout(s)
	case kind.Is("persistentvolumeclaims"):
		return judgeClaim(decode[corev1.PersistentVolumeClaim](s))
	case kind.Is("services"):
		if service := decode[corev1.Service](s); service.Spec.Type == corev1.ServiceTypeLoadBalancer && len(service.Status.LoadBalancer.Ingress) == 0 {
			return verdict{lack: "its load balancer has no address"}
		}
		return verdict{}
	case isBuiltIn(kind):
		return judgeBuiltIn(s)
	default:
		return judgeConditions(s)
	}
}

func judgePod(s subject) verdict {
	phase, _, _ := unstructured.NestedString(s.content.Object, "status", "phase")
	observed, reported := kube.ObservedGeneration(s.content)
	switch {
	case phase == string(corev1.PodSucceeded):
		return verdict{}
	case phase == string(corev1.PodFailed):
		return verdict{lack: phase, final: true}
	case s.condition(metav1.ConditionTrue, "Ready") == "":
		return verdict{lack: cmp.Or(phase, string(corev1.PodPending))}
	case reported && observed < s.Generation:
		return verdict{lack: staleStatus(observed, s.Generation), slight: true}
	default:
		return verdict{}
	}
}

func judgeJob(s subject) verdict {
	if s.condition(metav1.ConditionTrue, "Complete") != "" {
		return verdict{}
	} else if failure := s.condition(metav1.ConditionTrue, "Failed"); failure != "" {
		return verdict{lack: failure, final: true}
	}
	job := decode[batchv1.Job](s)
	if ptr.Deref(job.Spec.Suspend, false) {
		return verdict{lack: "not complete, and suspended"}
	}
	return verdict{lack: fmt.Sprintf("not complete, with %d active, %d succeeded and %d failed pods", job.Status.Active, job.Status.Succeeded, job.Status.Failed)}
}

func judgeClaim(claim *corev1.PersistentVolumeClaim) verdict {
	has, wants := claim.Status.Capacity.Storage(), claim.Spec.Resources.Requests.Storage()
	attributes := ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	switch {
	case claim.Status.Phase != corev1.ClaimBound:
		return verdict{lack: string(claim.Status.Phase) + ", and not bound to a volume"}
	case !has.IsZero() && has.Cmp(*wants) < 0:
		return verdict{lack: fmt.Sprintf("its volume has not grown from %s to %s", has, wants)}
	case attributes != "" && attributes != ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""):
		return verdict{lack: fmt.Sprintf("its volume does not have the VolumeAttributesClass %q yet", attributes)}
	default:
		return verdict{}
	}
}

// rollout has the fields of all the workloads that keep pods running.
type rollout struct {
	Spec struct {
		Replicas        *int32
		MinReadySeconds int32
		Paused          bool
		UpdateStrategy  struct {
			Type          string
			RollingUpdate struct{ Partition int32 }
		}
	}
	Status struct {
		ObservedGeneration                                          int64
		Replicas, ReadyReplicas, AvailableReplicas, UpdatedReplicas int32
		// These are a DaemonSet's.
		DesiredNumberScheduled, CurrentNumberScheduled, NumberReady, NumberAvailable, UpdatedNumberScheduled int32
	}
}

// rolloutOf returns a workload's rollout and the number of pods that it wants. It copies a
// DaemonSet's counts into the fields that the other kinds use.
func rolloutOf(s subject) (r *rollout, wanted int32) {
	r = decode[rollout](s)
	wanted, status := ptr.Deref(r.Spec.Replicas, 1), &r.Status
	switch {
	case s.Kind.Is("daemonsets.apps"):
		wanted, status.Replicas, status.UpdatedReplicas = status.DesiredNumberScheduled, status.CurrentNumberScheduled, status.UpdatedNumberScheduled
		status.ReadyReplicas, status.AvailableReplicas = status.NumberReady, status.NumberAvailable
	case s.Kind.Is("replicasets.apps"), s.Kind.Is("replicationcontrollers"):
		status.UpdatedReplicas = status.Replicas
	}
	return r, wanted
}

func judgeRollout(s subject) verdict {
	r, wanted := rolloutOf(s)
	status, toUpdate := r.Status, wanted-r.Spec.UpdateStrategy.RollingUpdate.Partition
	var lack string
	switch {
	case status.ReadyReplicas < wanted:
		lack = fmt.Sprintf("%d of %d replicas are ready", status.ReadyReplicas, wanted)
	case status.ObservedGeneration < s.Generation:
		lack = staleStatus(status.ObservedGeneration, s.Generation)
	case status.UpdatedReplicas < toUpdate && r.Spec.UpdateStrategy.Type == string(appsv1.OnDeleteStatefulSetStrategyType):
		lack = fmt.Sprintf("%d of %d replicas are updated, and under OnDelete the rest wait to be deleted", status.UpdatedReplicas, toUpdate)
	case status.UpdatedReplicas < toUpdate:
		lack = fmt.Sprintf("%d of %d replicas are updated", status.UpdatedReplicas, toUpdate)
	case status.Replicas > wanted:
		lack = fmt.Sprintf("it has %d replicas, and wants %d", status.Replicas, wanted)
	case status.AvailableReplicas < wanted && r.Spec.MinReadySeconds > 0:
		lack = fmt.Sprintf("%d of %d replicas have been ready for minReadySeconds", status.AvailableReplicas, wanted)
	default:
		return verdict{}
	}
	stalled := s.condition(metav1.ConditionFalse, string(appsv1.DeploymentProgressing))
	if strings.Contains(stalled, "ProgressDeadlineExceeded") && status.ObservedGeneration >= s.Generation {
		return verdict{lack: withDetail(lack, stalled), final: true, curable: true}
	}
	if r.Spec.Paused {
		lack += ", and it is paused"
	}
	// A status that a test has written often has little more than the number of ready replicas.
	return verdict{lack: lack, slight: status.ReadyReplicas >= wanted && status.ObservedGeneration == 0}
}

func staleStatus(observed, generation int64) string {
	return fmt.Sprintf("its status is for generation %d, and its spec is at generation %d", observed, generation)
}

// judgeConditions judges an object by its Ready condition, or by Available if it has none. Where neither
// the condition nor the status has an observedGeneration, the condition counts as current.
func judgeConditions(s subject) verdict {
	conditions := kube.Conditions(s.content)
	decisive := cmp.Or(meta.FindStatusCondition(conditions, "Ready"), meta.FindStatusCondition(conditions, "Available"))
	if decisive == nil {
		return verdict{lack: "it has no Ready or Available condition", slight: true, untended: true}
	}
	if decisive.Status != metav1.ConditionTrue {
		return verdict{lack: s.condition(decisive.Status, decisive.Type)}
	}
	observed := cmp.Or(decisive.ObservedGeneration, s.Generation)
	if overall, found := kube.ObservedGeneration(s.content); found {
		observed = min(observed, overall)
	}
	if observed < s.Generation {
		return verdict{lack: decisive.Type + " is True, but " + staleStatus(observed, s.Generation), slight: true, untended: true}
	}
	return verdict{}
}
