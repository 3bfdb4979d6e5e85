package report

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	// maxLines is the length after which each further section shows only its title and
	// first entry. This keeps a report within about 40 lines.
	maxLines        = 26
	linesPerSection = 7
)

// These section titles are also used in the report of "kcmenv inject".
const (
	HabitsTitle  = "Habits that a real garbage collector breaks"
	RacesTitle   = "Requests that lost a race with the garbage collector"
	DeletedTitle = "What the controllers deleted"
)

// A Section is a part of a report.
type Section struct {
	Title string
	// An entry may have several lines.
	Entries []string
	// Whole is set if the entries must not be cut short, because the cause is at their end.
	Whole bool
}

// Lines formats the sections that have entries, shortened to fit on a screen.
func Lines(sections []Section) (lines []string) {
	for _, s := range sections {
		lines = append(lines, s.lines(min(linesPerSection, maxLines-len(lines)))...)
	}
	return lines
}

// printed holds the entries of a report that has been printed, so that they are not repeated.
type printed struct {
	test    Test
	at      time.Time
	entries sets.Set[string]
}

// Report returns what happened in the window, or "" if all of it has already been reported.
// current is the test that the report is printed for.
func (w Window) Report(ctx context.Context, current Test) string {
	if w.Others != nil {
		w.others = w.Others()
	}
	sections, told := w.sections(ctx), w.told(current)
	now := printed{test: current, at: time.Now(), entries: sets.New[string]()}
	for i, s := range sections {
		var fresh []string
		for _, entry := range s.Entries {
			if !told.Has(entry) && !now.entries.Has(entry) {
				fresh = append(fresh, entry)
				now.entries.Insert(entry)
			}
		}
		sections[i].Entries = fresh
	}
	lines := Lines(sections)
	if len(lines) == 0 {
		return ""
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.printed = append(w.printed, now)
	if w.namespace != "" {
		return fmt.Sprintf("kcmenv: what happened in namespace %s during this test\n%s", w.namespace, strings.Join(lines, "\n"))
	}
	return "kcmenv: what happened during this test\n" + strings.Join(lines, "\n")
}

// lines formats the section in about room lines. It always includes the first entry.
func (s Section) lines(room int) (lines []string) {
	for i, entry := range s.Entries {
		if i == 0 {
			lines = []string{s.Title + ":"}
		} else if len(lines)+strings.Count(entry, "\n")+1 >= room && !s.Whole {
			return append(lines, fmt.Sprintf("  and %d more", len(s.Entries)-i))
		}
		for line := range strings.SplitSeq(entry, "\n") {
			lines = append(lines, "  "+line)
		}
	}
	return lines
}

// told returns the entries that have been printed for a test or its subtests since the
// window was opened.
func (w Window) told(test Test) sets.Set[string] {
	w.mu.Lock()
	defer w.mu.Unlock()
	told := sets.New[string]()
	for _, p := range w.printed {
		if p.at.After(w.opened) && test.contains(p.test) {
			told = told.Union(p.entries)
		}
	}
	return told
}

// Abridge removes from an explanation the lines that a report has already printed.
func (w Window) Abridge(explanation string, current Test) string {
	told, lines := w.told(current), strings.Split(explanation, "\n")
	kept := slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return told.Has(strings.TrimSpace(line)) })
	if len(kept) < len(lines) {
		kept = append(kept, `  see "What is stuck" above`)
	}
	return strings.Join(kept, "\n")
}
