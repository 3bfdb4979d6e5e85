package kubelet

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// A Wish has the rules that apply to a pod. Its own come before its namespace's.
type Wish struct{ Own, OfNamespace Rules }

// An Order is the rule that one container follows.
type Order struct {
	Rule
	// Own is set if the rule is in the pod's annotation, and Inherited if it is in the namespace's.
	Own, Inherited bool
}

// messageFor returns the order's message if it is for a state, and otherwise "".
func (o Order) messageFor(state State) string {
	if o.State != state {
		return ""
	}
	return o.Message
}

// Holding returns the order that keeps a pod from being ready, if one does.
func (w Wish) Holding(pod *corev1.Pod) (_ Order, found bool) {
	for _, c := range newStep(pod, Inputs{Wish: w}).all {
		// A container that is unready for no rule may be so for its probe.
		shows := c.shows(c.order.State) && BrokenProbe(c.spec) == ""
		if state := c.order.State; state == Manual || shows && state != Ready && !state.Exits() {
			return c.order, true
		}
	}
	return Order{}, false
}

// Manual reports whether a pod is left to the test.
func (w Wish) Manual(pod *corev1.Pod) bool { return newStep(pod, Inputs{Wish: w}).manual() }

// orderFor returns a container's order. One that can reach none of the states that are asked for stays as it is.
func (w Wish) orderFor(c *container) Order {
	rules := w.Own.rankedFor(c)
	own := len(rules) > 0
	if !own {
		rules = w.OfNamespace.rankedFor(c)
	}
	if len(rules) == 0 {
		return Order{Rule: Rule{State: Ready}}
	}
	for _, rule := range rules {
		if c.cannotReach(rule) == nil {
			return Order{Rule: rule, Own: own, Inherited: !own}
		}
	}
	return Order{Rule: Rule{State: c.shownState()}}
}

// rankedFor returns the limited rules that cover a container, the latest first, and then the one with no limit.
func (rs Rules) rankedFor(c *container) (ranked Rules) {
	for _, rule := range slices.Backward(rs) {
		if rule.Limited() && rule.covers(c) {
			ranked = append(ranked, rule)
		}
	}
	i := slices.IndexFunc(rs, func(rule Rule) bool { return !rule.Limited() })
	switch {
	case i < 0:
		return ranked
	case rs[i].State == Manual:
		return Rules{rs[i]}
	case rs[i].covers(c) || rs[i].State == Pending:
		return append(ranked, rs[i])
	default:
		return append(ranked, Rule{State: Ready})
	}
}

// Overruled returns an error if, once rules are added to a pod's own, no container would follow one of them.
func (rs Rules) Overruled(pod *corev1.Pod, own Rules) error {
	all := newStep(pod, Inputs{Wish: Wish{Own: own.With(rs...)}}).all
	for _, rule := range rs {
		covered := only(all, rule.covers)
		overruled := only(covered, func(c *container) bool { return c.order.Own && c.order.Rule != rule })
		if len(covered) > 0 && len(overruled) == len(covered) {
			return fmt.Errorf("the state %s would be overruled by its state %s; give it the same limit, or clear that with %s first", rule, overruled[0].order, Ready)
		}
	}
	return nil
}

func (r Rule) covers(c *container) bool {
	if !r.Limited() {
		return c.role == mainRole
	}
	return cmp.Or(r.Container, c.spec.Name) == c.spec.Name && sameImage(cmp.Or(r.Image, c.spec.Image), c.spec.Image)
}

// Unmatched returns an error if some rule's limit fits none of a pod's containers.
func (rs Rules) Unmatched(spec corev1.PodSpec) error {
	for _, rule := range rs {
		all := newStep(&corev1.Pod{Spec: spec}, Inputs{}).all
		if slices.ContainsFunc(all, rule.covers) {
			continue
		}
		var have []string
		for _, c := range all {
			have = append(have, fmt.Sprintf("%q with the image %q", c.spec.Name, c.spec.Image))
		}
		return fmt.Errorf("no container matches the state %s; the containers are %s", rule, strings.Join(have, ", "))
	}
	return nil
}

// Unreachable returns why a pod can no longer follow some rule, or nil.
func (rs Rules) Unreachable(pod *corev1.Pod) error {
	if err := rs.Unmatched(pod.Spec); err != nil {
		return err
	}
	for _, rule := range rs {
		if reason := cannotReach(pod, rule); reason != nil {
			return fmt.Errorf("cannot reach the state %s, because %w", rule, reason)
		}
	}
	return nil
}

func cannotReach(pod *corev1.Pod, rule Rule) (reason error) {
	ends := rule.State.Exits() || rule.State == Crashing && rule.Limited()
	covered := only(newStep(pod, Inputs{}).all, rule.covers)
	switch {
	case rule.State == Manual, rule.State == Ready && pod.DeletionTimestamp != nil:
		return nil // Manual holds a deletion up, and Ready lets it go on.
	case pod.DeletionTimestamp != nil:
		return errors.New("it is being deleted, and its replacement gets another name; set the state of its workload")
	case ends && slices.ContainsFunc(covered, func(c *container) bool { return c.ended() && c.shows(rule.State) }):
		return nil // It is there already.
	case Finished(pod):
		return fmt.Errorf("it has finished, in phase %s; set the state of a new pod", strings.TrimSuffix(string(pod.Status.Phase)+": "+pod.Status.Message, ": "))
	}
	for _, c := range covered {
		if reason = c.cannotReach(rule); reason == nil {
			break
		}
	}
	return reason
}

func (c *container) cannotReach(rule Rule) error {
	const setEarlier = "set that state on its namespace, or as the annotation " + StateAnnotation + ", before the pod is created"
	switch state := rule.State; {
	case state == Ready, state == Manual:
		return nil
	case state == Pending && c.hasRun(), state == NoImage && c.hasRun() && !c.imageChanged():
		return errors.New("its containers have started; " + setEarlier)
	case c.ended():
		return fmt.Errorf("its container %q has finished; %s", c.spec.Name, setEarlier)
	case state == Crashing && !rule.Limited() && !c.restartsAfter(crashCode):
		return fmt.Errorf("its restartPolicy is Never; use %s to make it fail", Exited(crashCode))
	default:
		return nil
	}
}

func (c *container) shownState() State {
	switch {
	case c.waitsFor(string(Crashing)):
		return Crashing
	case c.running() && !c.status.Ready:
		return Unready
	default:
		return Ready
	}
}

// Shown reports whether a pod, which the kubelet has just dealt with, shows a rule that was set on it.
// That is also so if the rule has been carried out and removed, or if other rules have overruled it.
func (w Wish) Shown(pod *corev1.Pod, rule Rule) bool {
	all := newStep(pod, Inputs{Wish: w}).all
	if Finished(pod) {
		return rule.State == Manual || slices.ContainsFunc(only(all, rule.covers), func(c *container) bool { return c.shows(rule.State) })
	}
	following := only(all, func(c *container) bool { return c.order == Order{Rule: rule, Own: true} })
	return len(following) == 0 || !rule.State.Exits() && slices.ContainsFunc(following, func(c *container) bool { return c.shows(rule.State) })
}

func (c *container) shows(state State) bool {
	if code, exits := state.ExitCode(); exits {
		return c.endedWith(code)
	}
	switch state {
	case Unready:
		return c.running()
	case Crashing:
		return c.waitsFor(string(Crashing)) || c.endedWith(crashCode)
	case NoImage:
		return c.waitsFor(c.pullFailure())
	default:
		return true // Ready only releases a container, which may go on waiting for other things.
	}
}
