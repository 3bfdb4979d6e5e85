package interrupt

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
)

// A Fault is what the operator meets at a write.
type Fault string

const (
	crash       Fault = "crash"
	serverError Fault = "error"
	conflict    Fault = "conflict"
	lostReply   Fault = "lost-reply"
	staleCache  Fault = "stale-cache"
)

var allFaults = []Fault{crash, serverError, conflict, lostReply, staleCache}

// These follow the scenario's own steps, which count from 1 and end each time that it settles.
const (
	// timerStep is the firing of the timers that are left at the end.
	timerStep  = -1
	afterwards = 0
)

// A write is a request that has changed something, or would have but for a fault.
type write struct {
	step   int
	byTest bool
	verb   string
	kind   schema.GroupKind
	// ref has the name that was asked for. A generated one has a star for its suffix.
	ref     audit.Ref
	created types.UID
	// changed holds the paths that an update or a patch has changed. result is the part of the object that
	// it wrote, with the masks applied.
	changed []string
	result  []outcome.Field

	// conditional is set if it has a resource version, and inReconcile if a reconcile made it.
	conditional, inReconcile bool
	faulted                  bool
}

func (w write) admits(fault Fault) bool {
	switch fault {
	case conflict:
		return w.conditional
	case staleCache:
		return w.inReconcile
	default:
		return true
	}
}

// A series is the operator's writes of one sort, to one object, within one step. It is what
// finds a write again in another run.
type series struct {
	step                   int
	verb, resource, object string
}

// A plan says which writes are the same in different runs.
type plan struct {
	// words is never changed, so that a case means the same throughout a search.
	words outcome.Vocabulary
}

func (p plan) seriesOf(masks outcome.Masks, w write) series {
	s := series{step: w.step, verb: w.verb, resource: w.ref.GroupResource().String(), object: p.words.Blur(masks, w.ref.Name)}
	if w.ref.Subresource != "" {
		s.resource += "/" + w.ref.Subresource
	}
	if !masks.IsOwn(w.ref.Namespace) && w.ref.Namespace != "" {
		s.object = p.words.Blur(masks, w.ref.Namespace) + "/" + s.object
	}
	return s
}

// writesOf returns the writes of a series in a run.
func (p plan) writesOf(s series, masks outcome.Masks, writes []write) (found []write) {
	for _, w := range writes {
		if !w.byTest && w.step == s.step && w.verb == s.verb && p.seriesOf(masks, w) == s {
			found = append(found, w)
		}
	}
	return found
}

// A Case is one fault at one write.
type Case struct {
	fault Fault
	series
	// nth counts from 1. It is 0 for the last of the series, which matters most, and is not always the same
	// in number, because an operator that is behind merges writes.
	nth int
}

var notInID = regexp.MustCompile(`[^A-Za-z0-9:./-]`)

// ID names the case for KCM_INTERRUPT. No shell needs it quoted.
func (c Case) ID() string {
	step := fmt.Sprint("step", c.step)
	if c.step == timerStep {
		step = "timer"
	}
	parts := []string{string(c.fault), step, c.verb, c.resource, c.object}
	if c.nth > 0 {
		parts = append(parts, fmt.Sprint(c.nth))
	}
	return notInID.ReplaceAllString(strings.Join(parts, ":"), "_")
}

// A planned case knows its write from one of the undisturbed runs.
type planned struct {
	Case
	example write
	masks   outcome.Masks
	// several is set if the series has more than one write there.
	several bool
	// merged is set if another undisturbed run has merged the write into the next.
	merged bool
}

// cases returns those of the undisturbed runs, in the order of their writes.
func (p plan) cases(undisturbed []*result) (all []planned) {
	known := map[Case]bool{}
	for _, r := range undisturbed {
		seen := map[series]int{}
		for _, w := range r.writes {
			if w.byTest || w.step == afterwards {
				continue
			}
			c := Case{series: p.seriesOf(r.Masks, w)}
			seen[c.series]++
			length := len(p.writesOf(c.series, r.Masks, r.writes))
			if seen[c.series] < length {
				c.nth = seen[c.series]
			}
			merged := c.nth >= p.shortest(c.series, undisturbed)
			for _, c.fault = range allFaults {
				if w.admits(c.fault) && !known[c] {
					known[c] = true
					all = append(all, planned{Case: c, example: w, masks: r.Masks, several: length > 1, merged: merged})
				}
			}
		}
	}
	return all
}

// shortest returns the fewest writes that a series has, in the runs that have it.
func (p plan) shortest(s series, runs []*result) (fewest int) {
	for _, r := range runs {
		if n := len(p.writesOf(s, r.Masks, r.writes)); n > 0 && (fewest == 0 || n < fewest) {
			fewest = n
		}
	}
	return fewest
}

// A target is how a run recognises the write of its case before it is sent.
type target struct {
	plan
	Case
	// The write is the first that fits last or, if that is nil, the one at position.
	last     *outcome.Likeness
	position int
}

// aim returns the target of a case. It goes by the content of a last write, if that is allowed and tells it from the others.
func (p plan) aim(c Case, undisturbed []*result, byContent bool) *target {
	t := &target{plan: p, Case: c, position: c.nth}
	if c.nth > 0 {
		return t
	}
	t.position = p.shortest(c.series, undisturbed)
	var earlier []write
	var results [][]outcome.Field
	for _, r := range undisturbed {
		if writes := p.writesOf(c.series, r.Masks, r.writes); len(writes) > 0 {
			earlier, results = append(earlier, writes[:len(writes)-1]...), append(results, writes[len(writes)-1].result)
		}
	}
	last := outcome.LikenessOf(p.words, results...)
	varies := len(earlier) > 0 || strings.HasSuffix(c.resource, "/status")
	if byContent && varies && !slices.ContainsFunc(earlier, func(w write) bool { return last.Fits(w.result) }) {
		t.last = &last
	}
	return t
}

// matches reports whether a write, which comes after some others, is the target.
func (t *target) matches(masks outcome.Masks, w write, before []write) bool {
	switch {
	case t.seriesOf(masks, w) != t.series || !w.admits(t.fault):
		return false
	case t.last != nil:
		return t.last.Fits(w.result)
	default:
		return len(t.writesOf(t.series, masks, before))+1 >= t.position
	}
}
