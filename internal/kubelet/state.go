// Package kubelet decides what a kubelet would write into a pod's status, if the
// pod's containers behaved as a test has asked. It does no I/O.
package kubelet

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

const (
	// StateAnnotation holds a State, on a pod or on its namespace.
	StateAnnotation = "kcmenv/pod-state"
	// obeyedAnnotation records on a pod that its containers have already exited and restarted for
	// its namespace's Exited state, so that they do so only once. It holds that state.
	obeyedAnnotation = "kcmenv/obeyed"
)

// A State is how a test wants a pod to behave.
type State string

// The states, besides those that Exited returns.
const (
	Ready    State = "Ready"
	Pending  State = "Pending"
	Unready  State = "Unready"
	Crashing State = "CrashLoopBackOff"
	NoImage  State = "ImagePullBackOff"
	Manual   State = "Manual"
)

const exitedPrefix = "Exited:"

// Exited returns the state in which a pod's containers exit with a code.
func Exited(code int32) State { return State(exitedPrefix + strconv.Itoa(int(code))) }

// ExitCode returns the code of a state that Exited has made.
func (s State) ExitCode() (code int32, exits bool) {
	digits, exits := strings.CutPrefix(string(s), exitedPrefix)
	number, err := strconv.ParseUint(digits, 10, 8)
	return int32(number), exits && err == nil
}

// ParseState parses a state, ignoring letter case and white space.
func ParseState(text string) (State, error) {
	word := strings.Join(strings.Fields(text), "")
	for _, state := range []State{Ready, Pending, Unready, Crashing, NoImage, Manual} {
		if strings.EqualFold(word, string(state)) {
			return state, nil
		}
	}
	if digits, exits := strings.CutPrefix(strings.ToLower(word), strings.ToLower(exitedPrefix)); exits {
		if code, valid := State(exitedPrefix + digits).ExitCode(); valid {
			return Exited(code), nil
		}
	}
	return "", fmt.Errorf("%q is not a pod state; use Ready, Pending, Unready, CrashLoopBackOff, ImagePullBackOff, Manual, "+
		"or Exited:CODE with a code from 0 to 255", text)
}

// AnnotatedState returns the state in a pod's or a namespace's annotations, or "" if there is none.
func AnnotatedState(annotations map[string]string) (State, error) {
	text := annotations[StateAnnotation]
	if strings.TrimSpace(text) == "" {
		return "", nil
	}
	return ParseState(text)
}

// A Wish is the state that applies to a pod.
type Wish struct {
	State State
	// Own is set if the state is in the pod's annotation, and Inherited if it is in the namespace's.
	Own, Inherited bool
	// OfNamespace is the namespace's state, whether or not it applies, or "".
	OfNamespace State
	// Problem says why the pod's annotation is ignored.
	Problem error
}

// WishFor returns the state that applies to a pod: its own, or else its namespace's. If the pod
// cannot reach that state, the wish is for the state that it is already in.
func WishFor(pod *corev1.Pod, namespaceAnnotations map[string]string) Wish {
	var wish Wish
	wish.State, wish.Problem = AnnotatedState(pod.Annotations)
	wish.OfNamespace, _ = AnnotatedState(namespaceAnnotations) // The namespace gets its own warning.
	if wish.Own = wish.State != ""; !wish.Own {
		wish.State, wish.Inherited = wish.OfNamespace, wish.OfNamespace != ""
	}
	if wish.State == "" {
		wish.State = Ready
	} else if err := Reachable(pod, wish.State); err != nil {
		if wish.Own {
			wish.Problem = err
		}
		wish.State, wish.Own, wish.Inherited = shownState(pod), false, false
	}
	return wish
}

func shownState(pod *corev1.Pod) State {
	for _, status := range pod.Status.ContainerStatuses {
		if waitsFor(status, string(Crashing)) {
			return Crashing
		} else if status.State.Running != nil && !status.Ready {
			return Unready
		}
	}
	return Ready
}

// Reachable returns why a pod can no longer get into a state, or nil.
func Reachable(pod *corev1.Pod, state State) error {
	code, exits := state.ExitCode()
	var reason error
	switch {
	case state == Manual, state == Ready && pod.DeletionTimestamp != nil:
		// Both are allowed during a deletion: Manual holds it up, and Ready lets it go on.
	case pod.DeletionTimestamp != nil:
		reason = errors.New("it is being deleted; set the state of its replacement")
	case Finished(pod) && exits && exitedWith(pod, code):
	case Finished(pod):
		reason = fmt.Errorf("it has finished, in phase %s; set the state of a new pod", pod.Status.Phase)
	case (state == Pending || state == NoImage) && slices.ContainsFunc(pod.Status.ContainerStatuses, hasRun):
		reason = fmt.Errorf("its containers have started; set that state on its namespace, or as the annotation %s, before the pod is created", StateAnnotation)
	case state == Crashing && !slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return restarts(pod, c, crashCode) }):
		reason = fmt.Errorf("its restartPolicy is Never; use %s to make it fail", Exited(crashCode))
	}
	if reason != nil {
		return fmt.Errorf("cannot reach the state %s, because %w", state, reason)
	}
	return nil
}

// Finished reports whether a pod is in a phase that it never leaves.
func Finished(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Live reports whether a pod has not finished, and is not being deleted.
func Live(pod *corev1.Pod) bool { return !Finished(pod) && pod.DeletionTimestamp == nil }

func exitedWith(pod *corev1.Pod, code int32) bool {
	return slices.ContainsFunc(pod.Status.ContainerStatuses, func(status corev1.ContainerStatus) bool {
		return status.State.Terminated != nil && status.State.Terminated.ExitCode == code
	})
}
