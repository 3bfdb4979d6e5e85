package kubelet

import (
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
)

// longestJobBackOff is the most that the Job controller waits before it replaces a failed pod.
const longestJobBackOff = 10 * time.Minute

// Inputs are all that a pod's next status depends on, besides the pod.
type Inputs struct {
	Wish
	Missing Missing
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
	// Blocked is set if an object that the pod refers to keeps it from reaching its wanted state.
	Blocked bool
}

// Unchanged returns the Outcome that leaves a pod as it is.
func Unchanged(pod *corev1.Pod) Outcome {
	return Outcome{Status: *pod.Status.DeepCopy(), Annotations: labels.Merge(pod.Annotations, nil)}
}

// A step works out one Outcome.
type step struct {
	Inputs
	Outcome
	pod         *corev1.Pod
	inits, apps []*container
}

// Next returns the status that follows a pod's present one, on a node that is ready.
func Next(pod *corev1.Pod, in Inputs) Outcome {
	s := &step{Inputs: in, pod: pod, Outcome: Unchanged(pod)}
	if Finished(pod) || in.State == Manual {
		return s.Outcome
	}
	s.inits = containersOf(pod, pod.Spec.InitContainers, pod.Status.InitContainerStatuses, in)
	s.apps = containersOf(pod, pod.Spec.Containers, pod.Status.ContainerStatuses, in)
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
	s.addWarnings()
	return s.Outcome
}

func (s *step) summarize() {
	s.Status.InitContainerStatuses, s.Status.ContainerStatuses = statusesOf(s.inits), statusesOf(s.apps)
	s.setConditions()
}

func (s *step) passThroughUnready() {
	restarted := slices.DeleteFunc(slices.Concat(s.inits, s.apps), func(c *container) bool { return !c.restarted || !c.status.Ready })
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

// MayStart reports whether Next could start a container. Only then is Inputs.Missing needed.
func MayStart(pod *corev1.Pod, state State) bool {
	if _, exits := state.ExitCode(); exits || state == Crashing {
		return Live(pod)
	}
	sidecars := slices.DeleteFunc(containersOf(pod, pod.Spec.InitContainers, pod.Status.InitContainerStatuses, Inputs{}), func(c *container) bool { return !c.isSidecar() })
	return Live(pod) && slices.ContainsFunc(append(sidecars, containersOf(pod, pod.Spec.Containers, pod.Status.ContainerStatuses, Inputs{})...), func(c *container) bool {
		return !c.running() || c.status.Image != c.spec.Image
	})
}

// Deadline returns when a started pod's activeDeadlineSeconds run out, and whether it
// has such a deadline.
func Deadline(pod *corev1.Pod) (time.Time, bool) {
	if pod.Spec.ActiveDeadlineSeconds == nil || pod.Status.StartTime == nil {
		return time.Time{}, false
	}
	return pod.Status.StartTime.Add(time.Duration(*pod.Spec.ActiveDeadlineSeconds) * time.Second), true
}

// admit writes what a kubelet knows as soon as it sees a pod.
func (s *step) admit() {
	if s.Status.ObservedGeneration = s.pod.Generation; s.Status.StartTime == nil {
		s.Status.StartTime = &s.Now
	}
	if s.Status.HostIP == "" {
		for _, ip := range s.HostIPs {
			s.Status.HostIP, s.Status.HostIPs = s.HostIPs[0], append(s.Status.HostIPs, corev1.HostIP{IP: ip})
		}
	}
}

// hasSandbox reports whether the pod's volumes are mounted and its network is set up.
func (s *step) hasSandbox() bool { return s.Status.PodIP != "" }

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
	if s.Annotations[obeyedAnnotation] != string(s.OfNamespace) {
		delete(s.Annotations, obeyedAnnotation)
	}
	notYet := reasonCreating
	if len(s.inits) > 0 {
		notYet = reasonInitializing
	}
	for _, c := range slices.Concat(s.inits, s.apps) {
		c.hold(notYet, "")
	}
	if s.State != Pending && !s.hasSandbox() && len(s.Missing.Volumes) == 0 {
		s.makeSandbox()
	}
	initialized := s.State != Pending && s.hasSandbox() && s.initialize()
	if initialized {
		s.runApps()
	}
	s.Blocked = s.State != Pending && (!initialized || slices.ContainsFunc(s.apps, func(c *container) bool { return waitsFor(c.status, reasonBadConfig) }))

	switch {
	case !slices.ContainsFunc(s.apps, func(c *container) bool { return !c.ended() }):
		s.Annotations = Unchanged(s.pod).Annotations
		s.finish(0)
	case slices.ContainsFunc(s.apps, func(c *container) bool { return !hasRun(c.status) }):
		s.Status.Phase = corev1.PodPending
	default:
		s.Status.Phase = corev1.PodRunning
	}
}

// initialize completes the init containers and starts the sidecars, in order. It reports whether
// the main containers may run.
func (s *step) initialize() bool {
	for _, c := range s.inits {
		if c.isSidecar() || !c.ended() {
			if c.run(); !c.running() {
				return s.appsHaveRun()
			}
		}
		if c.running() && !c.isSidecar() {
			c.exit(0)
		}
		c.status.Ready = true
	}
	return true
}

func (s *step) appsHaveRun() bool {
	return slices.ContainsFunc(s.apps, func(c *container) bool { return hasRun(c.status) })
}

func (s *step) runApps() {
	for _, c := range s.apps {
		switch {
		case s.State == NoImage:
			c.hold(string(NoImage), fmt.Sprintf("Back-off pulling image %q", c.spec.Image))
		case s.State == Crashing && waitsFor(c.status, string(Crashing)):
		default:
			if c.run(); s.State == Crashing && c.running() && restarts(s.pod, c.spec, crashCode) {
				c.crash()
			}
		}
	}
	if code, exits := s.State.ExitCode(); exits && !slices.ContainsFunc(s.apps, (*container).waiting) {
		s.exitApps(code)
	}
	for _, c := range s.apps {
		c.status.Ready = c.running() && s.State != Unready
	}
}

func (s *step) exitApps(code int32) {
	for _, c := range s.apps {
		if obeyed := !s.Own && s.Annotations[obeyedAnnotation] != "" && restarts(s.pod, c.spec, code); c.running() && !obeyed {
			c.exit(code)
			c.run()
		}
	}
	if s.Own {
		delete(s.Annotations, StateAnnotation)
	}
	if _, exits := s.OfNamespace.ExitCode(); exits {
		s.Annotations[obeyedAnnotation] = string(s.OfNamespace)
	}
}

// finish ends the pod. Any of its main containers that are still running exit with code.
func (s *step) finish(code int32) {
	for _, c := range s.inits {
		c.stop(0)
	}
	for _, c := range s.apps {
		c.stop(code)
	}
	if s.Status.Phase = corev1.PodSucceeded; slices.ContainsFunc(s.apps, (*container).failed) {
		s.Status.Phase = corev1.PodFailed
	}
	if owner := metav1.GetControllerOf(s.pod); s.Status.Phase == corev1.PodFailed && owner != nil && owner.Kind == "Job" {
		s.backdate()
	}
}

// backdate moves the containers' start and finish times into the past. The Job controller counts
// its back-off from the finish time, so it then replaces the failed pod at once.
func (s *step) backdate() {
	for _, c := range slices.Concat(s.inits, s.apps) {
		ended := c.status.State.Terminated
		if ended.FinishedAt.IsZero() {
			ended.StartedAt, ended.FinishedAt = s.Now, s.Now
		}
		ended.StartedAt.Time, ended.FinishedAt.Time = ended.StartedAt.Add(-longestJobBackOff), ended.FinishedAt.Add(-longestJobBackOff)
	}
}

func (s *step) addWarnings() {
	warn := func(reason, message string) {
		s.Warnings = append(s.Warnings, Warning{Reason: reason, Message: message})
	}
	if s.Blocked && !s.hasSandbox() {
		for _, message := range s.Missing.Volumes {
			warn("FailedMount", message)
		}
	}
	for _, c := range slices.Concat(s.inits, s.apps) {
		switch {
		case waitsFor(c.status, reasonBadConfig):
			warn("Failed", "Error: "+c.badConfig)
		case waitsFor(c.status, string(NoImage)):
			warn("Failed", "Error: "+string(NoImage))
		case waitsFor(c.status, string(Crashing)):
			warn("BackOff", fmt.Sprintf("Back-off restarting failed container %s in pod %s_%s(%s)", c.spec.Name, s.pod.Name, s.pod.Namespace, s.pod.UID))
		case c.running() && !c.status.Ready && c.spec.ReadinessProbe != nil:
			warn("Unhealthy", "Readiness probe failed")
		}
	}
}
