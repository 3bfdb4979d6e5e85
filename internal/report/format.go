package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// maxLines is the length after which each further section shows only its title and
	// first entry. This keeps a report within about 40 lines.
	maxLines        = 25
	linesPerSection = 7
	// mostExamples is how many entries are shown for one cause.
	mostExamples = 5
)

var titles = []string{
	Broken:   "What broke in the cluster",
	Operator: "What went wrong in the operator",
	Habits:   "Habits that a real garbage collector breaks",
	Missed:   "What was asked for too late",
	Refused:  "What RBAC refused",
	Stuck:    "What is stuck",
	Unready:  "What is not ready",
	Waiting:  "What is still being deleted",
	Warnings: "Warning Events",
	Deleted:  "What the controllers deleted",
	Logged:   "Errors in the processes' logs",
	Unknown:  "What is not known",
}

// A Style is a way to format a Report.
type Style int

const (
	// Short fits on a screen.
	Short Style = iota
	// Summary is for a whole run of tests. It leaves out no cause, but counts the repeats of each.
	Summary
	// Whole leaves out no entry.
	Whole
	// Uncut is like Whole, and does not even shorten a long line.
	Uncut
)

// A group is the entries of one topic with one cause, the best supported first.
type group []Entry

func (g group) title() string {
	if g[0].Evidence == Afterwards {
		return titles[g[0].Topic] + ", after the first failure"
	}
	return titles[g[0].Topic]
}

// A section is groups with one title.
type section []group

// sections sorts the entries, and drops those that repeat a text.
func (r Report) sections(style Style) (sections []section) {
	type key struct {
		topic Topic
		cause string
	}
	var groups []group
	index, seen := map[key]int{}, sets.New[string]()
	likeliestFirst := func(a, b Entry) int {
		return cmp.Or(cmp.Compare(b.Evidence, a.Evidence), cmp.Compare(a.Topic, b.Topic))
	}
	for _, e := range slices.SortedStableFunc(slices.Values(r), likeliestFirst) {
		if seen.Has(e.Text) {
			continue
		}
		seen.Insert(e.Text)
		k := key{topic: e.Topic, cause: e.Cause}
		if i, known := index[k]; known && e.Cause != "" && !style.keepsAll(e.Topic) {
			groups[i] = append(groups[i], e)
			continue
		}
		index[k] = len(groups)
		groups = append(groups, group{e})
	}
	for i, g := range groups {
		if i == 0 || g.title() != groups[i-1].title() {
			sections = append(sections, nil)
		}
		sections[len(sections)-1] = append(sections[len(sections)-1], g)
	}
	return sections
}

// keepsAll reports whether a topic's entries are all shown, in their order. The lines on what is
// stuck form chains, and the cause that matters is at the end of one.
func (s Style) keepsAll(topic Topic) bool { return s >= Whole || s == Short && topic == Stuck }

// Format returns the sections that have entries, or "" if there are none.
func (r Report) Format(style Style) string {
	p := page{cured: sets.New("")}
	for _, s := range r.sections(style) {
		switch topic := s[0][0].Topic; {
		case style.keepsAll(topic):
			p = p.with(s, len(s), func(group) int { return 1 })
		case style == Summary:
			p = p.with(s, len(s), group.examplesInSummary)
		default:
			p = p.withWhatFits(s)
		}
	}
	text := strings.Join(p.lines, "\n")
	if style == Uncut {
		return text
	}
	return printable.Cap(text)
}

func (g group) examplesInSummary() int {
	switch g[0].Evidence {
	case Hurt:
		return mostExamples
	case NoEvidence:
		return 1
	default:
		return 2
	}
}

// A page is the lines so far. Several objects often need the same cure, so each is given only once.
type page struct {
	lines []string
	cured sets.Set[string]
}

// withWhatFits gives up examples before it gives up a cause.
func (p page) withWhatFits(s section) page {
	room := len(p.lines) + min(linesPerSection, maxLines-len(p.lines))
	groups, examples := min(len(s), linesPerSection), mostExamples
	for {
		tried := p.with(s, groups, func(group) int { return examples })
		switch {
		case len(tried.lines) <= room || examples == 1 && groups == 1:
			return tried
		case examples > 1:
			examples--
		default:
			groups--
		}
	}
}

// with returns a copy of p that has the first few groups of a section too.
func (p page) with(s section, groups int, examples func(group) int) page {
	p = page{lines: append(slices.Clone(p.lines), s[0].title()+":"), cured: maps.Clone(p.cured)}
	for _, g := range s[:groups] {
		p.add(g, examples(g))
	}
	if rest := len(slices.Concat(s[groups:]...)); rest > 0 {
		p.lines = append(p.lines, fmt.Sprintf("  and %d more", rest))
	}
	return p
}

func (p *page) add(g group, examples int) {
	shown := g[:min(len(g), examples)]
	// An example with less evidence than the first would only distract from it.
	if weaker := slices.IndexFunc(shown, func(e Entry) bool { return e.Evidence < g[0].Evidence }); weaker > 0 {
		shown = shown[:weaker]
	}
	for i, e := range shown {
		text := e.Text
		if i == len(shown)-1 && len(shown) < len(g) {
			text += fmt.Sprintf(" (and %d more like this)", len(g)-len(shown))
		}
		if !p.cured.Has(e.Cure) {
			p.cured.Insert(e.Cure)
			text += "\n  Cure: " + e.Cure
		}
		for line := range strings.SplitSeq(text, "\n") {
			p.lines = append(p.lines, "  "+line)
		}
	}
}
