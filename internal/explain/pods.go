package explain

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// podCause returns why a pod is not ready, as text to append to its phase.
func (d *diagnosis) podCause(ctx context.Context, s subject) string {
	pod, cause := decode[corev1.Pod](s), ""
	switch {
	case kubelet.Finished(pod):
		cause = cmp.Or(pod.Status.Message, containerCause(pod))
	case pod.Spec.NodeName == "":
		cause = cmp.Or(s.condition(metav1.ConditionFalse, "PodScheduled"), d.schedulerCause(pod))
	default:
		if cause = cmp.Or(d.heldCause(ctx, pod), containerCause(pod)); cause == "" && pod.Status.Phase == corev1.PodPending {
			cause = cmp.Or(d.sandboxCause(ctx, pod), d.lastWarning(ctx, s))
		}
	}
	if cause = cmp.Or(cause, s.condition(metav1.ConditionFalse, "Ready")); cause != "" {
		return "; " + cause
	} else if d.Foreign || d.Nodes {
		return withDetail(", and not Ready", d.lastWarning(ctx, s))
	}
	return ", and not Ready, because " + NoKubelet
}

// NoKubelet says why pods do not start on a cluster without nodes, and what to do.
const NoKubelet = "there is no scheduler and no kubelet; " + cure.AddNodes + ", or " + cure.WriteStatus

func (d *diagnosis) schedulerCause(pod *corev1.Pod) string {
	switch {
	case !d.Nodes && !d.Foreign:
		return ""
	case pod.Spec.SchedulerName != corev1.DefaultSchedulerName:
		return fmt.Sprintf("not scheduled; is its scheduler %q running?", pod.Spec.SchedulerName)
	case !d.Status(binaries.Scheduler).Works():
		return "not scheduled, and kube-scheduler " + d.Status(binaries.Scheduler).String()
	default:
		return "not scheduled yet"
	}
}

// heldCause returns how the test itself keeps a pod from being ready, through the state of its node
// or its own state. It returns "" if the test does not.
func (d *diagnosis) heldCause(ctx context.Context, pod *corev1.Pod) string {
	if !d.Nodes {
		return ""
	}
	var node *corev1.Node
	if s, found := d.all(ctx, kube.Core("Node", false), "")[pod.Spec.NodeName]; found {
		node = decode[corev1.Node](s)
	}
	if err := kubelet.Idle(pod.Spec.NodeName, node); err != nil {
		return withDetail(err.Error(), evictionCause(pod, node))
	}
	// A state that cannot be read has a Warning Event of its own.
	var wish kubelet.Wish
	wish.Own, _ = kubelet.ParseRules(pod.Annotations[kubelet.StateAnnotation])
	wish.OfNamespace, _ = kubelet.ParseRules(d.namespaceAnnotation(ctx, pod.Namespace, kubelet.StateAnnotation))
	order, holds := wish.Holding(pod)
	held := "held in the state " + order.String()
	switch {
	case !holds:
		return ""
	case order.Inherited:
		return fmt.Sprintf("%s by its namespace's annotation %s; %s", held, kubelet.StateAnnotation, cure.FreeNamespace)
	case order.Own:
		return fmt.Sprintf("%s by its annotation %s; %s", held, kubelet.StateAnnotation, cure.FreePod)
	default:
		return held + "; " + cure.FreePod
	}
}

func (d *diagnosis) namespaceAnnotation(ctx context.Context, namespace, name string) string {
	return d.all(ctx, kube.NamespaceKind(), "")[namespace].Annotations[name]
}

// evictionCause says why a pod has not been evicted from a node that is down, or returns "".
func evictionCause(pod *corev1.Pod, node *corev1.Node) string {
	if !kubelet.Simulated(node) || pod.DeletionTimestamp != nil {
		return ""
	}
	switch eviction := kubelet.EvictionOf(pod, node); {
	case eviction == nil:
		return "it tolerates that for ever, so it is not evicted"
	case eviction.Seconds == kubelet.DefaultToleration:
		return fmt.Sprintf("it is evicted only after its default toleration of %d s, and %s", eviction.Seconds, cure.EvictNow)
	default:
		return fmt.Sprintf("it is evicted only after its toleration of %d s", eviction.Seconds)
	}
}

// containerCause describes the first container that has failed, is waiting with a message or has a
// probe that cannot work. It skips a container that is only waiting for those before it.
func containerCause(pod *corev1.Pod) string {
	for _, status := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := status.State.Waiting; waiting != nil && waiting.Message != "" {
			return fmt.Sprintf("container %q waits with %s: %s", status.Name, waiting.Reason, waiting.Message)
		}
		if ended := status.State.Terminated; ended != nil && ended.ExitCode != 0 {
			return strings.TrimSuffix(fmt.Sprintf("container %q exited with code %d (%s): %s", status.Name, ended.ExitCode, cmp.Or(ended.Reason, "Error"), ended.Message), ": ")
		}
	}
	for _, spec := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		if broken := kubelet.BrokenProbe(spec); broken != "" && kubelet.HasSandbox(pod.Status) {
			return broken
		}
	}
	return ""
}

// sandboxCause returns what holds the whole pod back, such as a volume that cannot be mounted. It reads the
// objects behind that itself, because the pod's status does not say, and its Events may be out of date.
func (d *diagnosis) sandboxCause(ctx context.Context, pod *corev1.Pod) string {
	if !d.Nodes {
		return ""
	}
	found, err := d.Client.Referenced(ctx, pod)
	if err != nil {
		return ""
	}
	var causes []string
	for _, warning := range kubelet.FindMissing(pod, found).Sandbox {
		causes = append(causes, warning.Reason+": "+warning.Message)
	}
	return strings.Join(causes, "; ")
}

// explainPod explains a terminating pod that waits for a kubelet to confirm its deletion.
func (e *explainer) explainPod(ctx context.Context, o kube.Object) {
	pod, err := e.Client.CoreV1().Pods(o.Namespace).Get(ctx, o.Name, metav1.GetOptions{})
	switch {
	case err != nil || pod.Spec.NodeName == "" || ptr.Deref(pod.DeletionGracePeriodSeconds, 1) == 0:
	case e.refusesDelete(ctx, kube.Identity{}, o):
	case e.Foreign:
		e.say(o, fmt.Sprintf("bound to node %q, and no kubelet has confirmed its deletion; %s", pod.Spec.NodeName, cure.NotForced))
	case e.Nodes:
		cause := cmp.Or(e.diagnosis.heldCause(ctx, pod), e.diagnosis.lastWarning(ctx, subject{Object: o}), "the simulated kubelet may only be slow; wait longer")
		e.say(o, "no kubelet has confirmed its deletion: "+cause+", or delete it with a grace period of 0")
	default:
		e.say(o, fmt.Sprintf("bound to node %q, and no kubelet will confirm its deletion; %s", pod.Spec.NodeName, cure.FinishPods))
	}
}
