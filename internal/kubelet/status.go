package kubelet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// longestJobBackOff is the most that the Job controller waits before it replaces a failed pod.
const longestJobBackOff = 10 * time.Minute

// Inputs are all that a pod's next status depends on, besides the pod.
type Inputs struct {
	Wish
	Missing Missing
	// Rejection is from Unsupported or Misfit, and ResizeRefusal from RefuseResize.
	Rejection, ResizeRefusal *Warning
	// PodIPs and HostIPs are used if the pod has none yet. The first of each is the primary one.
	PodIPs, HostIPs []string
	// Now is in whole seconds, which is the precision that the API server stores.
	Now metav1.Time
}

// A Warning is an Event that a kubelet would record.
type Warning struct{ Reason, Message string }

// An Outcome is what a kubelet makes of a pod.
type Outcome struct {
	Status   corev1.PodStatus
	Warnings []Warning
	// Annotations must be written together with the status. They keep containers that have been
	// restarted from exiting again.
	Annotations map[string]string
	// Interim, if set, is a status to write before Status. A restart makes a pod unready for a
	// moment, and operators watch for that.
	Interim *corev1.PodStatus
}

// Unchanged returns the Outcome that leaves a pod as it is.
func Unchanged(pod *corev1.Pod) Outcome {
	return Outcome{Status: *pod.Status.DeepCopy(), Annotations: labels.Merge(pod.Annotations, nil)}
}

// A step works out one Outcome.
type step struct {
	Inputs
	Outcome
	pod *corev1.Pod
	// inits includes the sidecars.
	inits, apps, ephemerals, all []*container
}

func newStep(pod *corev1.Pod, in Inputs) *step {
	s := &step{Inputs: in, pod: pod}
	for _, spec := range pod.Spec.InitContainers {
		role := initRole
		if ptr.Deref(spec.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			role = sidecarRole
		}
		s.inits = append(s.inits, newContainer(pod, spec, role, pod.Status.InitContainerStatuses, in))
	}
	for _, spec := range pod.Spec.Containers {
		s.apps = append(s.apps, newContainer(pod, spec, mainRole, pod.Status.ContainerStatuses, in))
	}
	for _, spec := range pod.Spec.EphemeralContainers {
		s.ephemerals = append(s.ephemerals, newContainer(pod, corev1.Container(spec.EphemeralContainerCommon), ephemeralRole, pod.Status.EphemeralContainerStatuses, in))
	}
	s.all = slices.Concat(s.inits, s.apps, s.ephemerals)
	return s
}

// Next returns the status that follows a pod's present one, on a node that is ready.
func Next(pod *corev1.Pod, in Inputs) Outcome {
	s := newStep(pod, in)
	s.Outcome = Unchanged(pod)
	if Finished(pod) || s.manual() {
		return s.Outcome
	}
	s.Status.ObservedGeneration = pod.Generation
	s.Status.StartTime = cmp.Or(s.Status.StartTime, &s.Now)
	if in.Rejection != nil {
		s.reject()
		return s.Outcome
	}
	s.admit()
	switch deadline, has := Deadline(pod); {
	case pod.DeletionTimestamp != nil && pod.Spec.RestartPolicy == corev1.RestartPolicyAlways:
		s.finish(0)
	case pod.DeletionTimestamp != nil:
		// The pod must fail, or a Job would count the interrupted work as done.
		s.finish(terminatedCode)
	case has && !in.Now.Time.Before(deadline):
		s.Status.Reason, s.Status.Message = "DeadlineExceeded", "Pod was active on the node longer than the specified deadline"
		s.finish(terminatedCode)
		s.Status.Phase = corev1.PodFailed
	default:
		s.advance()
	}
	s.passThroughUnready()
	s.summarize()
	s.backdate()
	s.addWarnings()
	return s.Outcome
}

// MayStart reports whether Next could start a container. Only then is Inputs.Missing needed.
func MayStart(pod *corev1.Pod, wish Wish) bool {
	return Live(pod) && slices.ContainsFunc(newStep(pod, Inputs{Wish: wish}).all, func(c *container) bool {
		return !c.ended() && (!c.running() || c.outdated() || c.order.State.Exits() || c.order.State == Crashing)
	})
}

func (s *step) reject() {
	s.Status.Phase = corev1.PodFailed
	s.Status.Reason = s.Rejection.Reason
	s.Status.Message = "Pod was rejected: " + s.Rejection.Message
	s.Warnings = []Warning{*s.Rejection}
}

// admit writes what a kubelet knows as soon as it accepts a pod.
func (s *step) admit() {
	if s.Status.HostIP == "" {
		for _, ip := range s.HostIPs {
			s.Status.HostIP, s.Status.HostIPs = s.HostIPs[0], append(s.Status.HostIPs, corev1.HostIP{IP: ip})
		}
	}
	notYet := reasonCreating
	if len(s.inits) > 0 {
		notYet = reasonInitializing
	}
	for _, c := range only(s.all, func(c *container) bool { return !c.hasRun() }) {
		c.status.Image = c.spec.Image
		c.wait(notYet, c.order.messageFor(Pending))
	}
}

func (s *step) manual() bool {
	return slices.ContainsFunc(s.all, func(c *container) bool { return c.order.State == Manual })
}

// held reports whether the test keeps the whole pod from starting.
func (s *step) held() bool {
	return !slices.ContainsFunc(s.all, func(c *container) bool { return c.order.State != Pending })
}

func (s *step) makeSandbox() {
	ips := s.PodIPs
	if s.pod.Spec.HostNetwork {
		ips = s.HostIPs
	}
	for _, ip := range ips {
		s.Status.PodIP, s.Status.PodIPs = ips[0], append(s.Status.PodIPs, corev1.PodIP{IP: ip})
	}
}

func (s *step) advance() {
	if !HasSandbox(s.Status) && !s.held() && len(s.Missing.Sandbox) == 0 {
		s.makeSandbox()
	}
	if HasSandbox(s.Status) {
		s.runContainers()
	}
	s.carryOutExits()
	if slices.ContainsFunc(s.all, func(c *container) bool { return c.takesAll }) {
		s.restartAll()
	}
	for _, c := range s.all {
		c.status.Ready = c.ready()
	}

	initFailed := slices.ContainsFunc(s.inits, (*container).failed)
	switch {
	case initFailed || len(only(s.apps, (*container).ended)) == len(s.apps):
		s.Annotations = Unchanged(s.pod).Annotations
		s.finish(0)
	case len(only(s.apps, (*container).hasRun)) < len(s.apps):
		s.Status.Phase = corev1.PodPending
	default:
		s.Status.Phase = corev1.PodRunning
	}
}

// runContainers completes the init containers and starts the sidecars, in order, and then the main containers.
func (s *step) runContainers() {
	for _, c := range s.ephemerals {
		c.follow()
	}
	// Once the main containers are up, a sidecar that fails holds nothing back.
	initialized := slices.ContainsFunc(s.apps, func(c *container) bool { return c.hasRun() && !c.waitsFor(reasonRestartingAll) })
	for _, c := range s.inits {
		if c.role == sidecarRole {
			c.follow()
		} else if !c.ended() {
			c.follow()
			c.complete()
		}
		if passed := c.endedWith(0) || c.role == sidecarRole && ptr.Deref(c.status.Started, false); !passed && !initialized {
			return
		}
	}
	for _, c := range s.apps {
		c.follow()
	}
}

// complete lets an init container finish, unless it is to go on running.
func (c *container) complete() {
	c.exitOnce()
	if c.running() && c.order.State != Unready {
		c.exit(0, c.order.messageFor(Ready))
	}
}

// finish ends the pod. Any of its main containers that are still running exit with code. Containers
// whose turn never came go on waiting.
func (s *step) finish(code int32) {
	initialized := len(s.inits) == 0 || s.inits[len(s.inits)-1].ready() || slices.ContainsFunc(s.apps, (*container).hasRun)
	for _, c := range s.all {
		switch {
		case c.role == mainRole && initialized:
			c.stop(code)
		case c.hasRun():
			c.stop(0)
		}
	}
	s.Status.Phase = corev1.PodSucceeded
	if slices.ContainsFunc(s.apps, func(c *container) bool { return !c.endedWith(0) }) {
		s.Status.Phase = corev1.PodFailed
	}
}

func (s *step) summarize() {
	s.Status.InitContainerStatuses = statusesOf(s.inits)
	s.Status.ContainerStatuses = statusesOf(byName(s.apps))
	s.Status.EphemeralContainerStatuses = statusesOf(byName(s.ephemerals))
	s.setConditions()
}

func byName(containers []*container) []*container {
	return slices.SortedFunc(slices.Values(containers), func(a, b *container) int { return strings.Compare(a.spec.Name, b.spec.Name) })
}

func statusesOf(containers []*container) (statuses []corev1.ContainerStatus) {
	for _, c := range containers {
		statuses = append(statuses, c.status)
	}
	return statuses
}

func (s *step) passThroughUnready() {
	restarted := only(s.all, func(c *container) bool { return c.restarted && c.running() && c.status.Ready })
	if len(restarted) == 0 || Condition(s.Status, corev1.PodReady).Status != corev1.ConditionTrue {
		return
	}
	for _, c := range restarted {
		c.status.Ready = false
	}
	s.summarize()
	s.Interim = s.Status.DeepCopy()
	for _, c := range restarted {
		c.status.Ready = true
	}
}

// backdate moves the end of a Job's failed pod into the past, so that the Job controller replaces it at
// once. That counts its back-off from when the containers ended, or, if some never ran, from the Ready condition.
func (s *step) backdate() {
	owner := metav1.GetControllerOf(s.pod)
	if s.Status.Phase != corev1.PodFailed || owner == nil || owner.APIVersion != "batch/v1" || owner.Kind != "Job" {
		return
	}
	past := func(t metav1.Time) metav1.Time { return metav1.NewTime(cmp.Or(t, s.Now).Add(-longestJobBackOff)) }
	for _, status := range slices.Concat(s.Status.InitContainerStatuses, s.Status.ContainerStatuses) {
		if ended := status.State.Terminated; ended != nil {
			ended.StartedAt, ended.FinishedAt = past(ended.StartedAt), past(ended.FinishedAt)
		}
	}
	for i, condition := range s.Status.Conditions {
		if condition.Type == corev1.PodReady && slices.ContainsFunc(s.apps, (*container).waiting) {
			s.Status.Conditions[i].LastTransitionTime = past(condition.LastTransitionTime)
		}
	}
}

func (s *step) addWarnings() {
	warn := func(reason, message string) {
		s.Warnings = append(s.Warnings, Warning{Reason: reason, Message: message})
	}
	if !HasSandbox(s.Status) && !s.held() {
		s.Warnings = append(s.Warnings, s.Missing.Sandbox...)
	}
	for _, c := range s.all {
		switch {
		case c.waitsFor(reasonBadConfig):
			warn("Failed", "Error: "+c.status.State.Waiting.Message)
		case c.waitsFor(reasonBadImage):
			warn("InspectFailed", c.status.State.Waiting.Message)
			warn("Failed", "Error: "+reasonBadImage)
		case c.waitsFor(c.pullFailure()):
			warn("Failed", "Error: "+c.pullFailure())
		case c.waitsFor(string(Crashing)):
			warn("BackOff", fmt.Sprintf("Back-off restarting failed container %s in pod %s", c.spec.Name, podID(s.pod)))
		case c.running() && BrokenProbe(c.spec) != "":
			warn("Unhealthy", BrokenProbe(c.spec))
		case c.running() && !c.status.Ready && c.spec.ReadinessProbe != nil:
			warn("Unhealthy", strings.TrimSuffix("Readiness probe failed: "+c.order.Message, ": "))
		}
	}
}
