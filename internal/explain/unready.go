package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// readiness is the fields, of any kind, that tell whether an object is ready.
type readiness struct {
	Spec struct {
		Replicas *int64 `json:"replicas"`
		NodeName string `json:"nodeName"`
	} `json:"spec"`
	Status struct {
		Phase         string             `json:"phase"`
		ReadyReplicas int64              `json:"readyReplicas"`
		Conditions    []metav1.Condition `json:"conditions"`
	} `json:"status"`
}

// condition returns the first of the types that has a status, as a phrase, or "".
func (r readiness) condition(status metav1.ConditionStatus, types ...string) string {
	for _, c := range r.Status.Conditions {
		if c.Status == status && slices.Contains(types, c.Type) {
			parts := slices.DeleteFunc([]string{c.Type + " is " + string(status), c.Reason, c.Message}, func(part string) bool { return part == "" })
			return strings.Join(parts, ": ")
		}
	}
	return ""
}

// Unready returns a line for each cause that keeps some of the objects from being ready.
// Pods come first, because what owns them usually waits for them.
func (c Cluster) Unready(ctx context.Context, objects []kube.Object) []string {
	type group struct{ kind, cause string }
	var order []group
	names := map[group][]string{}
	statuses := statuses{client: c.Client}
	for _, o := range slices.Concat(kube.Filter(objects, kube.Object.IsPod), kube.Filter(objects, mayHaveReadiness)) {
		r, found := statuses.of(ctx, o)
		if g := (group{kind: o.Kind.Name, cause: c.whyUnready(o, r)}); found && !o.Terminating() && g.cause != "" {
			if len(names[g]) == 0 {
				order = append(order, g)
			}
			names[g] = append(names[g], kube.QualifiedName(o.Namespace, o.Name))
		}
	}
	var lines []string
	for _, g := range order {
		lines = append(lines, printable.Line(NameGroup(g.kind, names[g][0], len(names[g]))+": "+g.cause))
	}
	return lines
}

// NameGroup names several objects of a kind by the first of them.
func NameGroup(kind, first string, count int) string {
	if count == 1 {
		return kind + " " + first
	}
	return fmt.Sprintf("%s %s and %d more", kind, first, count-1)
}

// mayHaveReadiness is for kinds other than pods. It leaves out a ReplicaSet that would only repeat its Deployment.
func mayHaveReadiness(o kube.Object) bool {
	if o.Kind.Group == "" {
		return o.Kind.Is("persistentvolumeclaims") || o.Kind.Is("nodes")
	}
	return !o.Kind.Is("replicasets.apps") || len(o.OwnerReferences) == 0
}

// whyUnready returns "" for an object that is ready, or that has no notion of it.
func (c Cluster) whyUnready(o kube.Object, r readiness) string {
	switch {
	case o.IsPod():
		return c.whyPodUnready(r)
	case o.Kind.Is("persistentvolumeclaims"):
		if r.Status.Phase == string(corev1.ClaimBound) {
			return ""
		}
		return r.Status.Phase + ", and not bound to a volume" + c.ifOff(controllers.VolumeBinder, "storage")
	case o.Kind.Is("deployments.apps"), o.Kind.Is("statefulsets.apps"), o.Kind.Is("replicasets.apps"):
		wanted := ptr.Deref(r.Spec.Replicas, 1)
		if r.Status.ReadyReplicas >= wanted {
			return ""
		}
		count := fmt.Sprintf("%d of %d replicas are ready", r.Status.ReadyReplicas, wanted)
		if failure := r.condition(metav1.ConditionTrue, "ReplicaFailure"); failure != "" {
			return count + "; " + failure
		}
		return count + c.ifOff(strings.ToLower(o.Kind.Name)+"-controller", "workloads")
	case o.Kind.Is("jobs.batch"):
		if r.condition(metav1.ConditionTrue, "Complete") != "" {
			return ""
		}
		return cmp.Or(r.condition(metav1.ConditionTrue, "Failed"), "not complete"+c.ifOff("job-controller", "workloads"))
	default:
		return cmp.Or(r.condition(metav1.ConditionFalse, "Ready", "Available"), r.condition(metav1.ConditionUnknown, "Ready", "Available"))
	}
}

func (c Cluster) whyPodUnready(r readiness) string {
	if r.Status.Phase == string(corev1.PodSucceeded) || r.condition(metav1.ConditionTrue, "Ready") != "" {
		return ""
	}
	if stated := r.condition(metav1.ConditionFalse, "PodScheduled", "Ready"); stated != "" {
		return r.Status.Phase + "; " + stated
	} else if c.Existing {
		return r.Status.Phase + ", and not Ready"
	}
	return r.Status.Phase + ", and not Ready, because there is no scheduler and no kubelet; write its status with Status().Update"
}

func (c Cluster) ifOff(controller, preset string) string {
	if c.Status(controller).State != controllers.Off {
		return ""
	}
	return fmt.Sprintf("; its controller is off, so write its status, or add +%s to KCM_CONTROLLERS", preset)
}

// statuses lists each kind once in each namespace.
type statuses struct {
	client *kube.Client
	lists  map[listKey]map[string]readiness
}

type listKey struct {
	kind      kube.Kind
	namespace string
}

func (s *statuses) of(ctx context.Context, o kube.Object) (readiness, bool) {
	key := listKey{kind: o.Kind, namespace: o.Namespace}
	if s.lists == nil {
		s.lists = map[listKey]map[string]readiness{}
	}
	if s.lists[key] == nil {
		s.lists[key] = map[string]readiness{}
		// The objects have just been listed, so a failure now is rare, and costs only these lines.
		if list, err := s.client.Dynamic.Resource(o.Kind.GroupVersionResource).Namespace(o.Namespace).List(ctx, metav1.ListOptions{}); err == nil {
			for _, item := range list.Items {
				// A custom kind may use the same names for something else.
				var r readiness
				if runtime.DefaultUnstructuredConverter.FromUnstructured(item.Object, &r) == nil {
					s.lists[key][item.GetName()] = r
				}
			}
		}
	}
	r, found := s.lists[key][o.Name]
	return r, found
}
