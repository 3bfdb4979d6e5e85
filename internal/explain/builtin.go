package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// builtInGroups are the groups that the API server itself serves. The suffix k8s.io does not tell,
// because CRDs use it too, and client-go's scheme does not, because suites add their kinds to it.
var builtInGroups = []string{
	"", "apps", "autoscaling", "batch", "policy", "admissionregistration.k8s.io", "apiextensions.k8s.io",
	"apiregistration.k8s.io", "certificates.k8s.io", "coordination.k8s.io", "discovery.k8s.io", "events.k8s.io",
	"flowcontrol.apiserver.k8s.io", "internal.apiserver.k8s.io", "lifecycle.k8s.io", "networking.k8s.io", "node.k8s.io",
	"rbac.authorization.k8s.io", "resource.k8s.io", "scheduling.k8s.io", "storage.k8s.io", "storagemigration.k8s.io",
}

func isBuiltIn(kind kube.Kind) bool { return slices.Contains(builtInGroups, kind.Group) }

// judgeBuiltIn judges an object of a built-in kind that is not a pod, a workload, a claim or a Service.
// A kind with no rule here has nothing to wait for.
func judgeBuiltIn(s subject) verdict {
	switch s.Kind.GroupResource().String() {
	case "nodes", "apiservices.apiregistration.k8s.io":
		return judgeConditions(s)
	case "customresourcedefinitions.apiextensions.k8s.io":
		return verdict{lack: cmp.Or(s.condition(metav1.ConditionFalse, "NamesAccepted"), s.lacksCondition("Established"))}
	case "horizontalpodautoscalers.autoscaling":
		return verdict{lack: s.condition(metav1.ConditionFalse, "AbleToScale")}
	case "flowschemas.flowcontrol.apiserver.k8s.io":
		return verdict{lack: s.condition(metav1.ConditionTrue, "Dangling")}
	case "volumeattachments.storage.k8s.io":
		attached, _, _ := unstructured.NestedBool(s.content.Object, "status", "attached")
		return verdict{lack: unless(attached, "it is not attached"), slight: !attached}
	case "resourceclaims.resource.k8s.io":
		allocated := s.has("status", "allocation")
		return verdict{lack: unless(allocated, "it is not allocated; that happens once a pod that uses it is scheduled"), slight: !allocated}
	case "certificatesigningrequests.certificates.k8s.io":
		unsigned := unless(s.has("status", "certificate"), "it has no certificate; is its signer running?")
		return judgeRequest(s, cmp.Or(s.lacksCondition("Approved"), unsigned))
	case "podcertificaterequests.certificates.k8s.io":
		return judgeRequest(s, s.lacksCondition("Issued"))
	case "storageversionmigrations.storagemigration.k8s.io":
		return judgeRequest(s, s.lacksCondition("Succeeded"))
	case "persistentvolumes":
		return judgeVolume(decode[corev1.PersistentVolume](s))
	case "poddisruptionbudgets.policy":
		return judgeBudget(s)
	case "resourcequotas":
		quota := decode[corev1.ResourceQuota](s)
		return awaiting(controllers.ResourceQuota, unless(equality.Semantic.DeepEqual(quota.Spec.Hard, quota.Status.Hard), "its limits are not in force yet"))
	case "secrets":
		forToken := s.content.Object["type"] == string(corev1.SecretTypeServiceAccountToken)
		return awaiting(controllers.ServiceAccountToken, unless(!forToken || s.has("data", corev1.ServiceAccountTokenKey), "it has no token yet"))
	case "servicecidrs.networking.k8s.io":
		return awaiting("service-cidr-controller", s.lacksCondition("Ready"))
	default:
		return verdict{}
	}
}

// awaiting returns the verdict on an object that is complete as it was written, but to which a controller adds if it runs.
func awaiting(controller, lack string) verdict {
	if lack == "" {
		return verdict{}
	}
	return verdict{lack: lack, slight: true, onlyWith: controller}
}

func unless(fine bool, lack string) string {
	if fine {
		return ""
	}
	return lack
}

func (s subject) has(path ...string) bool {
	_, found, _ := unstructured.NestedFieldNoCopy(s.content.Object, path...)
	return found
}

// lacksCondition says how a condition is not true, or returns "".
func (s subject) lacksCondition(kind string) string {
	if s.condition(metav1.ConditionTrue, kind) != "" {
		return ""
	}
	return cmp.Or(s.condition(metav1.ConditionFalse, kind), s.condition(metav1.ConditionUnknown, kind), fmt.Sprintf("it has no %s condition", kind))
}

// judgeRequest judges an object that asks for something to be done once.
func judgeRequest(s subject, lack string) verdict {
	if failure := s.condition(metav1.ConditionTrue, "Denied", "Failed"); failure != "" {
		return verdict{lack: failure, final: true}
	}
	return verdict{lack: lack}
}

func judgeVolume(volume *corev1.PersistentVolume) verdict {
	switch status := volume.Status; status.Phase {
	case corev1.VolumeAvailable, corev1.VolumeBound:
		return verdict{}
	case corev1.VolumeReleased:
		return verdict{lack: "Released, and no claim can bind it until its claimRef is removed", slight: true}
	case corev1.VolumeFailed:
		return verdict{lack: withDetail("Failed", status.Message), final: true}
	default:
		return awaiting(controllers.VolumeBinder, "Pending")
	}
}

// judgeBudget does not ask that a disruption be allowed, since a budget that allows none is at work.
func judgeBudget(s subject) verdict {
	if failure := s.condition(metav1.ConditionFalse, "DisruptionAllowed"); strings.Contains(failure, "SyncFailed") {
		return verdict{lack: failure}
	}
	observed, _ := kube.ObservedGeneration(s.content)
	return awaiting("disruption-controller", unless(observed >= s.Generation, staleStatus(observed, s.Generation)))
}
