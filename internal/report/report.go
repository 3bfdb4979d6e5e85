// Package report builds every report on a cluster: that of a failed test, of "kcmenv inject", "run"
// and "why", and the list of what is terminating in an export. A [Builder] gathers a [Report], which
// formats itself.
package report

import (
	"cmp"
	"fmt"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/deletions"
)

const (
	// maxLines is the length after which each further section shows only its title and
	// first entry. This keeps a report within about 40 lines.
	maxLines        = 25
	linesPerSection = 7
)

// A Topic is what one section of a Report is about.
type Topic int

// The topics, with the likeliest cause of a failure first.
const (
	Broken Topic = iota
	Operator
	Habits
	Refused
	Missed
	Stuck
	Unready
	Waiting
	Races
	Warnings
	Deleted
	Logged
	Unknown
)

var titles = []string{
	Broken:   "What broke in the cluster",
	Operator: "What went wrong in the operator",
	Habits:   "Habits that a real garbage collector breaks",
	Refused:  "What RBAC refused",
	Missed:   "Why requests got NotFound",
	Stuck:    "What is stuck",
	Unready:  "What is not ready",
	Waiting:  "What is still being deleted",
	Races:    "Requests that lost a race with the garbage collector",
	Warnings: "Warning Events",
	Deleted:  "What the controllers deleted",
	Logged:   "Errors in the processes' logs",
	Unknown:  "What is not known",
}

var pastTitles = map[Topic]string{
	Stuck:   "What was stuck at the end",
	Unready: "What was not ready at the end",
	Waiting: "What was still being deleted",
}

// An Entry is one finding. Its text may have several lines.
type Entry struct {
	Text string
	Cure string `json:",omitempty"`
}

// A Report holds findings by topic.
type Report map[Topic][]Entry

// Add adds an entry for each text.
func (r Report) Add(topic Topic, texts ...string) {
	for _, text := range texts {
		r[topic] = append(r[topic], Entry{Text: text})
	}
}

// AddHabit adds a habit, with its cure.
func (r Report) AddHabit(habit deletions.Habit) {
	topic := Habits
	if habit.OftenHarmless {
		topic = Races
	}
	r[topic] = append(r[topic], Entry{Text: habit.String(), Cure: habit.Cure})
}

// Texts returns those of a topic's entries.
func (r Report) Texts(topic Topic) (texts []string) {
	for _, entry := range r[topic] {
		texts = append(texts, entry.Text)
	}
	return texts
}

// A Style is a way to format a Report.
type Style int

const (
	// Short fits on a screen.
	Short Style = iota
	// Past is like Short, for clusters that have ended. Each entry under Stuck is about one cluster.
	Past
	// Whole leaves nothing out.
	Whole
)

// Format returns the sections that have entries, or "" if there are none.
func (r Report) Format(style Style) string {
	var lines []string
	cured := sets.New("")
	for i, title := range titles {
		topic, room := Topic(i), min(linesPerSection, maxLines-len(lines))
		if style == Past {
			title = cmp.Or(pastTitles[topic], title)
		}
		// A chain of causes must not be cut short, because the one that matters is at its end.
		whole := style == Whole || style == Short && topic == Stuck
		var section []string
		for j, entry := range r[topic] {
			text := entry.Text
			// Several objects often show the same habit, so give each cure only once.
			if !cured.Has(entry.Cure) {
				text += "\n  Cure: " + entry.Cure
			}
			if j == 0 {
				section = []string{title + ":"}
			} else if !whole && len(section)+strings.Count(text, "\n")+1 >= room {
				section = append(section, fmt.Sprintf("  and %d more", len(r[topic])-j))
				break
			}
			cured.Insert(entry.Cure)
			for line := range strings.SplitSeq(text, "\n") {
				section = append(section, "  "+line)
			}
		}
		lines = append(lines, section...)
	}
	return strings.Join(lines, "\n")
}
