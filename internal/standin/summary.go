package standin

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// shownFolders keeps the report short when many packages have had a cluster.
const shownFolders = 3

// A summary is what the stand-ins have reported, grouped by their launchers' working
// directories. There is no way to know which launcher's tests failed, so the folders with
// habits (see deletions.Habit) or stuck objects are printed first.
type summary struct{ folders []*folder }

type folder struct {
	path                                                   string
	notes, habits, races, stuck, unready, waiting, actions []string
	cured                                                  map[string]bool
}

func (s *summary) add(path string, m message) {
	i := slices.IndexFunc(s.folders, func(f *folder) bool { return f.path == path })
	if i < 0 {
		i, s.folders = len(s.folders), append(s.folders, &folder{path: path, cured: map[string]bool{}})
	}
	f := s.folders[i]
	switch {
	case m.Note != "" && !slices.Contains(f.notes, m.Note):
		f.notes = append(f.notes, m.Note)
	case m.Action != "":
		f.actions = append(f.actions, m.Action)
	case m.Habit != nil:
		f.addHabit(*m.Habit)
	case m.Found != nil:
		// One cluster's causes form a chain. Join them into one entry, so that they are not
		// cut short.
		if len(m.Found.Stuck) > 0 {
			f.stuck = append(f.stuck, strings.Join(m.Found.Stuck, "\n"))
		}
		f.unready, f.waiting = append(f.unready, m.Found.Unready...), append(f.waiting, m.Found.Waiting...)
	}
}

func (f *folder) addHabit(h habit) {
	entry := h.Cause
	if !f.cured[h.Cure] {
		entry += "\n  Cure: " + h.Cure
	}
	if f.cured[h.Cure] = true; h.OftenHarmless {
		f.races = append(f.races, entry)
	} else {
		f.habits = append(f.habits, entry)
	}
}

func (f *folder) suspicion() (score int) {
	for _, entries := range [][]string{f.habits, f.stuck, f.races, f.unready} {
		score = 2*score + min(len(entries), 1)
	}
	return score
}

func (f *folder) lines() []string {
	latestFirst := slices.Clone(f.actions)
	slices.Reverse(latestFirst)
	return report.Lines([]report.Section{
		{Title: report.HabitsTitle, Entries: f.habits},
		{Title: "What was stuck at the end", Entries: f.stuck},
		{Title: "What was not ready at the end", Entries: f.unready},
		{Title: "What was still being deleted", Entries: f.waiting},
		{Title: report.RacesTitle, Entries: f.races},
		{Title: report.DeletedTitle, Entries: latestFirst},
		{Title: "What is not known", Entries: f.notes},
	})
}

// name returns the folder's path, relative to the working directory if it is inside that.
func (f *folder) name() string {
	here, _ := os.Getwd() // Without it, the whole path is shown.
	if relative, err := filepath.Rel(here, f.path); err == nil && filepath.IsLocal(relative) {
		return printable.Name(relative)
	}
	return printable.Name(f.path)
}

func (s *summary) String() string {
	folders := slices.DeleteFunc(slices.Clone(s.folders), func(f *folder) bool { return len(f.lines()) == 0 })
	slices.SortStableFunc(folders, func(a, b *folder) int { return cmp.Compare(b.suspicion(), a.suspicion()) })
	var text strings.Builder
	var omitted []string
	for i, f := range folders {
		switch {
		case i >= shownFolders:
			omitted = append(omitted, f.name())
		case len(s.folders) == 1:
			fmt.Fprintf(&text, "kcmenv: what happened while the command ran\n%s\n", strings.Join(f.lines(), "\n"))
		default:
			fmt.Fprintf(&text, "kcmenv: what happened in the clusters of %s\n%s\n", f.name(), strings.Join(f.lines(), "\n"))
		}
	}
	if len(omitted) > 0 {
		fmt.Fprintf(&text, "kcmenv: for the reports of %s, run those tests by themselves\n", strings.Join(omitted, ", "))
	}
	return text.String()
}
