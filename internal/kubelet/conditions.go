package kubelet

import (
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const reasonCompleted = "PodCompleted"

// Condition returns one of a pod's conditions, or the zero value.
func Condition(status corev1.PodStatus, kind corev1.PodConditionType) corev1.PodCondition {
	if i := slices.IndexFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind }); i >= 0 {
		return status.Conditions[i]
	}
	return corev1.PodCondition{}
}

// A finding is the content of a pod condition. Its reason and message are those of a real kubelet,
// because operators match on them.
type finding struct {
	holds           bool
	reason, message string
}

// setCondition sets one condition, and leaves the others, such as readiness gates, as they are.
func setCondition(status *corev1.PodStatus, kind corev1.PodConditionType, f finding, now metav1.Time) {
	i := slices.IndexFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		i, status.Conditions = len(status.Conditions), append(status.Conditions, corev1.PodCondition{Type: kind})
	}
	condition, value := &status.Conditions[i], corev1.ConditionFalse
	if f.holds {
		value = corev1.ConditionTrue
	}
	if condition.Status != value {
		condition.Status, condition.LastTransitionTime = value, now
	}
	condition.Reason, condition.Message, condition.ObservedGeneration = f.reason, f.message, status.ObservedGeneration
}

// OnLostNode returns what the control plane makes of a pod whose node is not ready.
func OnLostNode(pod *corev1.Pod, now metav1.Time) Outcome {
	outcome := Unchanged(pod)
	if Condition(pod.Status, corev1.PodReady).Status == corev1.ConditionTrue {
		setCondition(&outcome.Status, corev1.PodReady, finding{}, now)
		outcome.Warnings = []Warning{{"NodeNotReady", "Node is not ready"}}
	}
	return outcome
}

// EvictionMessage is the reason that the control plane gives when a taint evicts a pod.
const EvictionMessage = "Taint manager: deleting due to NoExecute taint"

// BeforeEviction returns the status that a pod gets before a taint evicts it.
func BeforeEviction(pod *corev1.Pod, now metav1.Time) corev1.PodStatus {
	status := *pod.Status.DeepCopy()
	setCondition(&status, corev1.DisruptionTarget, finding{true, "DeletionByTaintManager", EvictionMessage}, now)
	return status
}

func (s *step) setConditions() {
	sandbox, initialized, containers := finding{holds: HasSandbox(s.Status)}, s.initializedCondition(), s.containersCondition()
	switch s.Status.Phase {
	case corev1.PodSucceeded:
		sandbox, initialized.reason, containers = finding{}, reasonCompleted, finding{reason: reasonCompleted}
	case corev1.PodFailed:
		sandbox, containers = finding{}, finding{reason: "PodFailed"}
	}
	ready := containers
	if ready.holds {
		ready = s.gatesCondition()
	}
	setCondition(&s.Status, corev1.PodReadyToStartContainers, sandbox, s.Now)
	setCondition(&s.Status, corev1.PodInitialized, initialized, s.Now)
	setCondition(&s.Status, corev1.PodReady, ready, s.Now)
	setCondition(&s.Status, corev1.ContainersReady, containers, s.Now)
	setCondition(&s.Status, corev1.PodScheduled, finding{holds: true}, s.Now)
	if s.mayRestartAll() {
		setCondition(&s.Status, "AllContainersRestarting", finding{}, s.Now)
	}
	if refusal := s.ResizeRefusal; refusal != nil {
		setCondition(&s.Status, corev1.PodResizePending, finding{true, refusal.Reason, refusal.Message}, s.Now)
	} else {
		s.Status.Conditions = slices.DeleteFunc(s.Status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodResizePending })
	}
}

func unreadyNames(containers []*container) (names []string) {
	for _, c := range containers {
		if !c.status.Ready {
			names = append(names, c.spec.Name)
		}
	}
	return names
}

func (s *step) initializedCondition() finding {
	names := unreadyNames(s.inits)
	if len(names) == 0 || Condition(s.Status, corev1.PodInitialized).Status == corev1.ConditionTrue ||
		slices.ContainsFunc(s.apps, func(c *container) bool { return c.status.ContainerID != "" }) {
		return finding{holds: true}
	}
	return finding{reason: "ContainersNotInitialized", message: fmt.Sprintf("containers with incomplete status: %s", names)}
}

func (s *step) containersCondition() finding {
	sidecars := only(s.inits, func(c *container) bool { return c.role == sidecarRole })
	if names := unreadyNames(append(sidecars, s.apps...)); len(names) > 0 {
		return finding{reason: "ContainersNotReady", message: fmt.Sprintf("containers with unready status: %s", names)}
	}
	return finding{holds: true}
}

func (s *step) gatesCondition() finding {
	var closed []string
	for _, gate := range s.pod.Spec.ReadinessGates {
		switch condition := Condition(s.Status, gate.ConditionType); {
		case condition.Type == "":
			closed = append(closed, fmt.Sprintf("corresponding condition of pod readiness gate %q does not exist.", gate.ConditionType))
		case condition.Status != corev1.ConditionTrue:
			closed = append(closed, fmt.Sprintf(`the status of pod readiness gate %q is not "True", but %s`, gate.ConditionType, condition.Status))
		}
	}
	if len(closed) > 0 {
		return finding{reason: "ReadinessGatesNotReady", message: strings.Join(closed, ", ")}
	}
	return finding{holds: true}
}
