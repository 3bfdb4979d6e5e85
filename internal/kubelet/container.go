package kubelet

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
)

// A kubelet's reasons for a container that waits.
const (
	reasonCreating     = "ContainerCreating"
	reasonInitializing = "PodInitializing"
	reasonBadConfig    = "CreateContainerConfigError"
	reasonBadImage     = "InvalidImageName"
	reasonNeverPull    = "ErrImageNeverPull"
)

const (
	crashCode = 1
	// A shell reports these for a process that SIGKILL or SIGTERM has ended.
	killedCode     = 137
	terminatedCode = 143

	// restartAll is an action of a restart rule, from Kubernetes 1.35.
	restartAll corev1.ContainerRestartRuleAction = "RestartAllContainers"
)

// A role is what a container is to its pod.
type role int

const (
	mainRole role = iota
	initRole
	sidecarRole
	ephemeralRole
)

// A container is one of a pod's containers, with the status that is being worked out for it.
type container struct {
	pod    *corev1.Pod
	spec   corev1.Container
	role   role
	status corev1.ContainerStatus
	order  Order
	now    metav1.Time
	// badConfig says why the container cannot be created, or is "".
	badConfig string
	// These tell what the current call of Next has done. takesAll is set if the container's
	// exit restarts the whole pod.
	restarted, exited, takesAll bool
}

func newContainer(pod *corev1.Pod, spec corev1.Container, role role, statuses []corev1.ContainerStatus, in Inputs) *container {
	c := &container{pod: pod, spec: spec, role: role, now: in.Now, badConfig: in.Missing.Config[spec.Name]}
	c.status = corev1.ContainerStatus{Name: spec.Name, Image: spec.Image}
	if i := slices.IndexFunc(statuses, func(status corev1.ContainerStatus) bool { return status.Name == spec.Name }); i >= 0 {
		c.status = *statuses[i].DeepCopy()
	}
	if in.ResizeRefusal != nil && c.status.Resources != nil {
		c.spec.Resources = *c.status.Resources
	}
	c.order = in.orderFor(c)
	return c
}

func only(containers []*container, keep func(*container) bool) []*container {
	return slices.DeleteFunc(slices.Clone(containers), func(c *container) bool { return !keep(c) })
}

func (c *container) running() bool { return c.status.State.Running != nil }

func (c *container) waiting() bool { return c.status.State.Waiting != nil }

func (c *container) waitsFor(reason string) bool {
	return c.waiting() && c.status.State.Waiting.Reason == reason
}

func (c *container) ended() bool { return c.status.State.Terminated != nil }

func (c *container) endedWith(code int32) bool {
	return c.ended() && c.status.State.Terminated.ExitCode == code
}

func (c *container) failed() bool { return c.ended() && !c.endedWith(0) }

func (c *container) hasRun() bool {
	return c.running() || c.ended() || c.status.LastTerminationState.Terminated != nil
}

func (c *container) imageChanged() bool { return !sameImage(c.status.Image, c.spec.Image) }

// outdated reports whether a change to the spec makes a running container restart.
func (c *container) outdated() bool {
	return c.imageChanged() || slices.ContainsFunc(c.spec.ResizePolicy, func(policy corev1.ContainerResizePolicy) bool {
		return policy.RestartPolicy == corev1.RestartContainer && c.resized(policy.ResourceName)
	})
}

func (c *container) resized(name corev1.ResourceName) bool {
	has, wants := c.status.Resources, c.spec.Resources
	return has != nil && (!has.Requests[name].Equal(wants.Requests[name]) || !has.Limits[name].Equal(wants.Limits[name]))
}

// restartRule returns the action of the first restart rule for an exit code, or "".
func (c *container) restartRule(code int32) corev1.ContainerRestartRuleAction {
	for _, rule := range c.spec.RestartPolicyRules {
		if on := rule.ExitCodes; on != nil && slices.Contains(on.Values, code) == (on.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

// restartsAfter reports whether the container is started again after it exits with a code.
func (c *container) restartsAfter(code int32) bool {
	policy := corev1.RestartPolicy(ptr.Deref(c.spec.RestartPolicy, corev1.ContainerRestartPolicy(c.pod.Spec.RestartPolicy)))
	switch {
	case c.restartRule(code) != "":
		return true
	case c.role == ephemeralRole || policy == corev1.RestartPolicyNever:
		return false
	default:
		return code != 0 || policy == corev1.RestartPolicyAlways && c.role != initRole
	}
}

func (c *container) enter(state corev1.ContainerState) {
	if c.ended() {
		c.status.LastTerminationState = c.status.State
	}
	c.status.State = state
	c.status.Ready = false
	c.status.Started = ptr.To(c.running() && undeclaredPort(c.spec, c.spec.StartupProbe) == "")
}

func (c *container) wait(reason, message string) {
	c.enter(corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason, Message: message}})
}

// follow brings the container into the state of its order, unless that is an exit.
func (c *container) follow() {
	switch state := c.order.State; {
	case state == Pending:
	case state == Crashing && c.waitsFor(string(Crashing)):
		if last := c.status.LastTerminationState.Terminated; last != nil {
			last.Message = cmp.Or(c.order.Message, last.Message)
		}
	case state == Crashing:
		c.run()
		c.crash()
	default:
		c.run()
	}
}

// run starts or restarts the container, unless it has ended for good or something is in its way.
func (c *container) run() {
	switch {
	case c.running() && c.outdated():
		c.exit(0, "")
	case c.running():
		c.noteResources()
		return
	case c.ended() && !c.restartsAfter(c.status.State.Terminated.ExitCode):
		return
	}
	if reason, message := c.obstacle(); reason != "" {
		c.wait(reason, message)
		return
	}
	if c.hasRun() {
		c.status.RestartCount++
		c.restarted = true
	}
	c.enter(corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: c.now}})
	c.status.ContainerID = fmt.Sprintf("simulated://%x", sha256.Sum256(fmt.Appendln(nil, c.pod.UID, c.spec.Name, c.status.RestartCount)))
	c.status.Image = fullImage(c.spec.Image)
	c.status.ImageID = imageID(c.spec.Image)
	c.status.VolumeMounts = mountStatuses(c.spec)
	c.noteResources()
}

// obstacle returns why the container cannot be started, if it cannot. A kubelet sees to the images first.
func (c *container) obstacle() (reason, message string) {
	badImage := invalidImage(c.spec.Image)
	for _, volume := range c.pod.Spec.Volumes {
		if volume.Image != nil && mounts(c.spec, volume.Name) {
			badImage = cmp.Or(badImage, invalidImage(volume.Image.Reference))
		}
	}
	switch {
	case badImage != "":
		return reasonBadImage, badImage
	case c.order.State == NoImage && c.pullFailure() == reasonNeverPull:
		return reasonNeverPull, cmp.Or(c.order.Message, fmt.Sprintf("Container image %q is not present with pull policy of Never", c.spec.Image))
	case c.order.State == NoImage:
		return string(NoImage), cmp.Or(c.order.Message, fmt.Sprintf("Back-off pulling image %q", c.spec.Image))
	case c.badConfig != "":
		return reasonBadConfig, c.badConfig
	default:
		return "", ""
	}
}

// pullFailure returns the reason with which the container waits for an image that cannot be had.
func (c *container) pullFailure() string {
	if c.spec.ImagePullPolicy == corev1.PullNever {
		return reasonNeverPull
	}
	return string(NoImage)
}

func mountStatuses(spec corev1.Container) (statuses []corev1.VolumeMountStatus) {
	for _, mount := range spec.VolumeMounts {
		status := corev1.VolumeMountStatus{Name: mount.Name, MountPath: mount.MountPath, ReadOnly: mount.ReadOnly}
		if mount.ReadOnly {
			status.RecursiveReadOnly = ptr.To(corev1.RecursiveReadOnlyDisabled)
		}
		if ptr.Deref(mount.RecursiveReadOnly, corev1.RecursiveReadOnlyDisabled) != corev1.RecursiveReadOnlyDisabled {
			status.RecursiveReadOnly = ptr.To(corev1.RecursiveReadOnlyEnabled)
		}
		statuses = append(statuses, status)
	}
	return statuses
}

// noteResources copies the container's resources from its spec to its status, which also
// completes an in-place resize.
func (c *container) noteResources() {
	c.status.Resources = &corev1.ResourceRequirements{Requests: c.spec.Resources.Requests, Limits: c.spec.Resources.Limits}
	c.status.AllocatedResources = c.spec.Resources.Requests
}

// exit ends a running container.
func (c *container) exit(code int32, message string) {
	ended := &corev1.ContainerStateTerminated{
		ExitCode: code, Reason: "Completed", Message: message,
		ContainerID: c.status.ContainerID, StartedAt: c.status.State.Running.StartedAt, FinishedAt: c.now,
	}
	if code != 0 {
		ended.Reason = "Error"
	}
	c.enter(corev1.ContainerState{Terminated: ended})
}

// exitOnce carries out an order to exit, if the container has one and is running. It then starts the
// container again, if its restart policy says so.
func (c *container) exitOnce() {
	code, exits := c.order.State.ExitCode()
	if !exits || !c.running() || c.exited {
		return
	}
	c.exit(code, c.order.Message)
	if c.order.State == OOMKilled {
		c.status.State.Terminated.Reason = string(OOMKilled)
	}
	c.exited = true
	c.takesAll = c.restartRule(code) == restartAll
	if !c.takesAll {
		c.run()
	}
}

// crash puts a running container into CrashLoopBackOff, or fails it for good if it is never restarted.
// It fails twice, because a kubelet backs off only after it has tried one restart.
func (c *container) crash() {
	if !c.running() {
		return
	}
	c.exit(crashCode, c.order.Message)
	c.run()
	if c.running() {
		c.exit(crashCode, c.order.Message)
		c.wait(string(Crashing), fmt.Sprintf("back-off 10s restarting failed container=%s pod=%s", c.spec.Name, podID(c.pod)))
	}
}

// stop ends a container for good, whatever its state. If it is running, it exits with code.
func (c *container) stop(code int32) {
	switch last := c.status.LastTerminationState.Terminated; {
	case c.running():
		c.exit(code, "")
	case c.ended():
	case last != nil:
		c.enter(corev1.ContainerState{Terminated: last.DeepCopy()})
	default:
		c.enter(corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
			ExitCode: killedCode, Reason: "ContainerStatusUnknown", Message: "The container could not be located when the pod was terminated",
		}})
	}
}

// ready reports whether a container counts toward its pod's readiness or initialization.
func (c *container) ready() bool {
	switch c.role {
	case initRole:
		return c.endedWith(0)
	case ephemeralRole:
		return false
	default:
		return c.running() && c.order.State != Unready && BrokenProbe(c.spec) == ""
	}
}

// BrokenProbe returns a kubelet's message for a probe that keeps a container from ever being ready, or "".
func BrokenProbe(spec corev1.Container) string {
	kind, port := "Startup", undeclaredPort(spec, spec.StartupProbe)
	if port == "" {
		kind, port = "Readiness", undeclaredPort(spec, spec.ReadinessProbe)
	}
	if port == "" {
		return ""
	}
	return fmt.Sprintf("%s probe errored and resulted in unknown state: container %q has no port named %q", kind, spec.Name, port)
}

// undeclaredPort returns the name of a probe's port if the container has no such port, or "".
func undeclaredPort(spec corev1.Container, probe *corev1.Probe) string {
	var port intstr.IntOrString
	switch {
	case probe == nil:
	case probe.HTTPGet != nil:
		port = probe.HTTPGet.Port
	case probe.TCPSocket != nil:
		port = probe.TCPSocket.Port
	}
	if slices.ContainsFunc(spec.Ports, func(declared corev1.ContainerPort) bool { return declared.Name == port.StrVal }) {
		return ""
	}
	return port.StrVal
}
