package interrupt

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/outcome"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const mostPaths = 3

// action returns a phrase such as "updates the status of Database db (status.phase)".
func (w write) action(masks outcome.Masks) string {
	object := masks.Describe(cmp.Or(w.kind.Kind, w.ref.Resource), w.ref.Namespace, w.ref.Name)
	if w.ref.Subresource != "" {
		object = fmt.Sprintf("the %s of %s", w.ref.Subresource, object)
	}
	if len(w.changed) > 0 {
		object += " (" + printable.Line(strings.Join(abridge(outline(w.changed), mostPaths), ", ")) + ")"
	}
	verbs := map[string]string{"create": "creates", "update": "updates", "patch": "patches", "delete": "deletes", "deletecollection": "deletes each matching"}
	return verbs[w.verb] + " " + object
}

var outlinePattern = regexp.MustCompile(`^[^.\[]+(\.[^.\[]+)?`)

// outline cuts many paths down to their first two fields.
func outline(paths []string) (outer []string) {
	if len(paths) <= mostPaths {
		return paths
	}
	for _, path := range paths {
		outer = append(outer, cmp.Or(outlinePattern.FindString(path), path))
	}
	return slices.Compact(outer)
}

func (w write) line(masks outcome.Masks) string {
	if w.byTest {
		return "the test " + w.action(masks)
	}
	return "the operator " + w.action(masks)
}

// sentence returns a clause such as "the operator creates Secret db, and then crashes".
func (p planned) sentence() string {
	ends := map[Fault]string{
		crash:       "and then crashes",
		serverError: "and the API server refuses that with an error",
		conflict:    "and the API server refuses that with a conflict",
		lostReply:   "and the reply is lost",
		staleCache:  "and its next reconcile reads a stale cache",
	}
	sentence := p.example.line(p.masks)
	if p.several {
		sentence += fmt.Sprintf(" for the %s time", ordinal(p.nth))
	}
	if p.step > 1 {
		sentence += fmt.Sprint(" in step ", p.step)
	}
	if p.step == timerStep {
		sentence += " after a timer"
	}
	return sentence + ", " + ends[p.fault]
}

func ordinal(nth int) string {
	if words := []string{"last", "first", "second", "third"}; nth < len(words) {
		return words[nth]
	}
	suffix := map[int]string{1: "st", 2: "nd", 3: "rd"}[nth%10]
	if suffix == "" || nth%100/10 == 1 {
		suffix = "th"
	}
	return fmt.Sprint(nth, suffix)
}

const raceCause = "a race, most often with the operator's own cache, which lacks what it has just written. " +
	"Give each child a name that follows from its owner, so that a second create fails. Or does the scenario go on without Settle, or reuse something outside the cluster?"

func usualCause(fault Fault, v verdict) string {
	surplus := slices.ContainsFunc(v.differences, func(d outcome.Difference) bool { return d.Surplus })
	switch {
	case v.run.trouble != nil && v.run.trouble.ofOperator:
		return "the reconcile cannot deal with work that is half done, such as a create that gets AlreadyExists or a delete that gets NotFound. " +
			"Have each step look at what is there first."
	case fault == staleCache && surplus:
		return "the operator takes its cache's word that something has not been done yet, and does it again. " +
			"Give each child a name that follows from its owner, so that a second create fails, or check with mgr.GetAPIReader() first."
	case fault == staleCache:
		return "the operator acts on a cache that lacks its own last write. " +
			"Write with the resource version that was read, so that such a write conflicts, or check with mgr.GetAPIReader() first."
	case surplus:
		return "the operator does something, and only then records that it has. Without the record, it does that again. " +
			"Make the action safe to repeat, as with a name that follows from its owner."
	case fault == crash:
		return "the next reconcile takes this write for a sign that the work is done, or needs something that was only in memory. " +
			"Check each piece of work by itself, or record what is due before the write that hides it."
	case fault == lostReply:
		return "the operator takes an error to mean that nothing was written, or does the rest of its work only in the reconcile that makes this write. " +
			"Check each piece of work by itself."
	default:
		return "the operator drops the error or gives up on it, or its retry skips this write because an earlier one has succeeded. " +
			"Return the error, and check each piece of work by itself."
	}
}
