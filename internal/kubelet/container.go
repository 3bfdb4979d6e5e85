package kubelet

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// A kubelet's reasons for a container that waits.
const (
	reasonCreating     = "ContainerCreating"
	reasonInitializing = "PodInitializing"
	reasonBadConfig    = "CreateContainerConfigError"
)

const (
	crashCode = 1
	// A shell reports these for a process that SIGKILL or SIGTERM has ended.
	killedCode     = 137
	terminatedCode = 143
)

// A container is one of a pod's containers, with the status that is being worked out for it.
type container struct {
	pod    *corev1.Pod
	spec   corev1.Container
	status corev1.ContainerStatus
	now    metav1.Time
	// badConfig says why the container cannot be created, or is "".
	badConfig string
	// restarted is set if the current call of Next has restarted the container.
	restarted bool
}

func containersOf(pod *corev1.Pod, specs []corev1.Container, statuses []corev1.ContainerStatus, in Inputs) (containers []*container) {
	for _, spec := range specs {
		c := &container{pod: pod, spec: spec, now: in.Now, badConfig: cmp.Or(in.Missing.Config[spec.Name], rootConflict(pod, spec))}
		c.status = corev1.ContainerStatus{Name: spec.Name, Image: spec.Image}
		if i := slices.IndexFunc(statuses, func(status corev1.ContainerStatus) bool { return status.Name == spec.Name }); i >= 0 {
			c.status = *statuses[i].DeepCopy()
		}
		containers = append(containers, c)
	}
	return containers
}

// rootConflict returns the kubelet's message if a container has both runAsNonRoot and runAsUser 0.
// That is the only check of a container's user that needs no image.
func rootConflict(pod *corev1.Pod, c corev1.Container) string {
	shared, own := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}), ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
	if ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) && ptr.Deref(cmp.Or(own.RunAsUser, shared.RunAsUser), 1) == 0 {
		return "container's runAsUser breaks non-root policy"
	}
	return ""
}

func statusesOf(containers []*container) (statuses []corev1.ContainerStatus) {
	for _, c := range containers {
		statuses = append(statuses, c.status)
	}
	return statuses
}

func hasRun(status corev1.ContainerStatus) bool {
	return status.State.Running != nil || status.State.Terminated != nil || status.LastTerminationState.Terminated != nil
}

func waitsFor(status corev1.ContainerStatus, reason string) bool {
	return status.State.Waiting != nil && status.State.Waiting.Reason == reason
}

// restarts reports whether a container is started again after it exits with a code.
func restarts(pod *corev1.Pod, c corev1.Container, code int32) bool {
	for _, rule := range c.RestartPolicyRules {
		if on := rule.ExitCodes; on != nil && slices.Contains(on.Values, code) == (on.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return true
		}
	}
	policy := corev1.RestartPolicy(ptr.Deref(c.RestartPolicy, corev1.ContainerRestartPolicy(pod.Spec.RestartPolicy)))
	return policy == corev1.RestartPolicyAlways || policy == corev1.RestartPolicyOnFailure && code != 0
}

func (c *container) running() bool { return c.status.State.Running != nil }

func (c *container) waiting() bool { return c.status.State.Waiting != nil }

func (c *container) ended() bool { return c.status.State.Terminated != nil }

func (c *container) failed() bool { return c.ended() && c.status.State.Terminated.ExitCode != 0 }

// isSidecar reports whether an init container is a sidecar.
func (c *container) isSidecar() bool {
	return ptr.Deref(c.spec.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways
}

func (c *container) enter(state corev1.ContainerState) {
	if c.ended() {
		c.status.LastTerminationState = c.status.State
	}
	c.status.State, c.status.Ready, c.status.Started = state, false, ptr.To(state.Running != nil)
}

func (c *container) wait(reason, message string) {
	c.enter(corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: message}})
}

// hold keeps a container that has never run from starting.
func (c *container) hold(reason, message string) {
	if !hasRun(c.status) {
		c.status.Image = c.spec.Image
		c.wait(reason, message)
	}
}

// run starts or restarts the container, unless it has ended for good or badConfig is set.
func (c *container) run() {
	switch {
	case c.running() && c.status.Image != c.spec.Image:
		c.exit(0)
	case c.running():
		c.noteResources()
		return
	case c.ended() && !restarts(c.pod, c.spec, c.status.State.Terminated.ExitCode):
		return
	}
	if c.badConfig != "" {
		c.wait(reasonBadConfig, c.badConfig)
		return
	}
	if hasRun(c.status) {
		c.status.RestartCount, c.restarted = c.status.RestartCount+1, true
	}
	c.enter(corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: c.now}})
	c.status.ContainerID = fmt.Sprintf("simulated://%x", sha256.Sum256(fmt.Appendln(nil, c.pod.UID, c.spec.Name, c.status.RestartCount)))
	if c.status.Image, c.status.ImageID = c.spec.Image, c.spec.Image; !strings.Contains(c.spec.Image, "@") {
		c.status.ImageID += fmt.Sprintf("@sha256:%x", sha256.Sum256([]byte(c.spec.Image)))
	}
	c.noteResources()
}

// noteResources copies the container's resources from its spec to its status, which also
// completes an in-place resize.
func (c *container) noteResources() {
	c.status.Resources = &corev1.ResourceRequirements{Requests: c.spec.Resources.Requests, Limits: c.spec.Resources.Limits}
	c.status.AllocatedResources = c.spec.Resources.Requests
}

// exit ends a running container.
func (c *container) exit(code int32) {
	ended := &corev1.ContainerStateTerminated{
		ExitCode: code, Reason: "Completed", ContainerID: c.status.ContainerID, StartedAt: c.status.State.Running.StartedAt, FinishedAt: c.now,
	}
	if code != 0 {
		ended.Reason = "Error"
	}
	c.enter(corev1.ContainerState{Terminated: ended})
}

// crash puts a running container into CrashLoopBackOff. The container fails twice, because a
// kubelet backs off only after it has tried one restart.
func (c *container) crash() {
	c.exit(crashCode)
	if c.run(); c.running() {
		c.exit(crashCode)
		c.wait(string(Crashing), fmt.Sprintf("back-off 10s restarting failed container=%s pod=%s_%s(%s)", c.spec.Name, c.pod.Name, c.pod.Namespace, c.pod.UID))
	}
}

// stop ends a container for good, whatever its state. If it is running, it exits with code.
func (c *container) stop(code int32) {
	switch last := c.status.LastTerminationState.Terminated; {
	case c.running():
		c.exit(code)
	case c.ended():
	case last != nil:
		c.enter(corev1.ContainerState{Terminated: last.DeepCopy()})
	default:
		c.enter(corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
			ExitCode: killedCode, Reason: "ContainerStatusUnknown", Message: "The container could not be located when the pod was terminated",
		}})
	}
}
