package kubelet

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// DefaultToleration is how many seconds admission lets a pod stay on a node that is lost, unless the pod says otherwise.
const DefaultToleration = 300

// conditionTaints has the taint for each condition that is bad when it is true.
var conditionTaints = map[corev1.NodeConditionType]string{
	corev1.NodeMemoryPressure:     corev1.TaintNodeMemoryPressure,
	corev1.NodeDiskPressure:       corev1.TaintNodeDiskPressure,
	corev1.NodePIDPressure:        corev1.TaintNodePIDPressure,
	corev1.NodeNetworkUnavailable: corev1.TaintNodeNetworkUnavailable,
}

// Taints returns the taints of a node once the node-lifecycle controller has matched them to its cordon and its conditions.
func Taints(node *corev1.Node, now metav1.Time) []corev1.Taint {
	noSchedule := func(key string) corev1.Taint { return corev1.Taint{Key: key, Effect: corev1.TaintEffectNoSchedule} }
	noExecute := func(key string) corev1.Taint { return corev1.Taint{Key: key, Effect: corev1.TaintEffectNoExecute} }
	readiness := NodeCondition(node.Status, corev1.NodeReady).Status
	due := map[corev1.Taint]bool{
		noSchedule(corev1.TaintNodeUnschedulable): node.Spec.Unschedulable,
		noSchedule(corev1.TaintNodeNotReady):      readiness == corev1.ConditionFalse,
		noExecute(corev1.TaintNodeNotReady):       readiness == corev1.ConditionFalse,
		noSchedule(corev1.TaintNodeUnreachable):   readiness == corev1.ConditionUnknown,
		noExecute(corev1.TaintNodeUnreachable):    readiness == corev1.ConditionUnknown,
	}
	for kind, key := range conditionTaints {
		due[noSchedule(key)] = NodeCondition(node.Status, kind).Status == corev1.ConditionTrue
	}
	var taints []corev1.Taint
	for _, taint := range node.Spec.Taints {
		bare := corev1.Taint{Key: taint.Key, Effect: taint.Effect}
		if wanted, managed := due[bare]; wanted || !managed {
			taints = append(taints, taint)
		}
		delete(due, bare)
	}
	maps.DeleteFunc(due, func(_ corev1.Taint, wanted bool) bool { return !wanted })
	byText := func(a, b corev1.Taint) int { return strings.Compare(a.ToString(), b.ToString()) }
	for _, taint := range slices.SortedFunc(maps.Keys(due), byText) {
		if taint.Effect == corev1.TaintEffectNoExecute {
			taint.TimeAdded = &now
		}
		taints = append(taints, taint)
	}
	return taints
}

// tolerationOf returns a pod's first toleration of a taint, or nil. Toleration.ToleratesTaint
// is of no use, because its signature differs between the versions of k8s.io/api that users have.
func tolerationOf(pod *corev1.Pod, taint corev1.Taint) *corev1.Toleration {
	for _, t := range pod.Spec.Tolerations {
		named := (t.Key == "" || t.Key == taint.Key) && (t.Effect == "" || t.Effect == taint.Effect)
		if named && (t.Operator == corev1.TolerationOpExists || t.Value == taint.Value) {
			return &t
		}
	}
	return nil
}

// An Eviction is what a node's NoExecute taint has in store for a pod.
type Eviction struct {
	Taint corev1.Taint
	// Seconds is how long the pod tolerates the taint.
	Seconds int64
}

// EvictionOf returns the eviction that the pod tolerates for the shortest time, or nil if it may stay on the node for ever.
func EvictionOf(pod *corev1.Pod, node *corev1.Node) (first *Eviction) {
	for _, taint := range node.Spec.Taints {
		toleration := tolerationOf(pod, taint)
		if taint.Effect != corev1.TaintEffectNoExecute || toleration != nil && toleration.TolerationSeconds == nil {
			continue
		}
		eviction := Eviction{Taint: taint}
		if toleration != nil {
			eviction.Seconds = max(*toleration.TolerationSeconds, 0)
		}
		if first == nil || eviction.Seconds < first.Seconds {
			first = &eviction
		}
	}
	return first
}
