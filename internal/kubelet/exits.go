package kubelet

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

const (
	// obeyedAnnotation holds the rules of a pod's namespace for which its containers have already
	// exited and restarted, so that they do so only once.
	obeyedAnnotation = "kcmenv/obeyed"

	reasonRestartingAll = "RestartingAllContainers"
)

// carryOutExits ends the containers that are ordered to exit, and records that it has. The containers
// of one rule exit together, once none of them is waiting. An init container has exited in its turn.
func (s *step) carryOutExits() {
	recorded, _ := ParseRules(s.Annotations[obeyedAnnotation]) // Only this function writes it.
	var own, obeyed Rules
	for _, rule := range s.Own {
		if !rule.State.Exits() || !s.exitTogether(Order{Rule: rule, Own: true}, false) {
			own = append(own, rule)
		}
	}
	for _, rule := range s.OfNamespace {
		done := slices.Contains(recorded, rule)
		if rule.State.Exits() {
			done = s.exitTogether(Order{Rule: rule, Inherited: true}, done) || done
		}
		// An exit for the pod's own rule also stands for its namespace's, which would otherwise follow at once.
		if done || rule.State.Exits() && slices.ContainsFunc(s.all, func(c *container) bool { return c.exited && c.order.Own && rule.covers(c) }) {
			obeyed = append(obeyed, rule)
		}
	}
	if len(own) < len(s.Own) {
		s.annotate(StateAnnotation, own)
	}
	s.annotate(obeyedAnnotation, obeyed)
}

// exitTogether reports whether the containers with an order have carried it out. If they have done
// so before, only those exit that would not be restarted.
func (s *step) exitTogether(order Order, again bool) (done bool) {
	code, _ := order.State.ExitCode()
	following := only(s.all, func(c *container) bool { return c.order == order })
	if len(following) == 0 || slices.ContainsFunc(following, func(c *container) bool { return c.waiting() && !c.exited }) {
		return false
	}
	for _, c := range following {
		if !again || !c.restartsAfter(code) {
			c.exitOnce()
		}
	}
	return true
}

func (s *step) annotate(name string, rules Rules) {
	delete(s.Annotations, name)
	if len(rules) > 0 {
		s.Annotations[name] = rules.String()
	}
}

// restartAll removes every container, and runs them again from the first init container on.
func (s *step) restartAll() {
	for _, c := range only(slices.Concat(s.inits, s.apps), (*container).hasRun) {
		if c.running() {
			c.exit(killedCode, "")
			c.status.State.Terminated.Reason = reasonRestartingAll
		}
		c.wait(reasonRestartingAll, "")
	}
	s.runContainers()
}

// mayRestartAll reports whether a pod has a rule that restarts all its containers.
func (s *step) mayRestartAll() bool {
	return slices.ContainsFunc(s.all, func(c *container) bool {
		return slices.ContainsFunc(c.spec.RestartPolicyRules, func(rule corev1.ContainerRestartRule) bool { return rule.Action == restartAll })
	})
}
