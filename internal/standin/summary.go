package standin

import (
	"cmp"
	"fmt"
	"maps"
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
	path  string
	found report.Report
}

func (s *summary) add(path string, found report.Report) {
	i := slices.IndexFunc(s.folders, func(f *folder) bool { return f.path == path })
	if i < 0 {
		i = len(s.folders)
		s.folders = append(s.folders, &folder{path: path, found: report.Report{}})
	}
	all := s.folders[i].found
	for topic, entries := range found {
		switch {
		// One cluster's causes form a chain. Join them into one entry, so that they are not cut short.
		case topic == report.Stuck:
			all.Add(topic, strings.Join(found.Texts(topic), "\n"))
		case topic == report.Unknown && slices.Equal(all[topic], entries):
		default:
			all[topic] = append(all[topic], entries...)
		}
	}
}

func (f *folder) suspicion() (score int) {
	for _, topic := range []report.Topic{report.Habits, report.Stuck, report.Races, report.Unready} {
		score = 2*score + min(len(f.found[topic]), 1)
	}
	return score
}

func (f *folder) text() string {
	found := maps.Clone(f.found)
	found[report.Deleted] = slices.Clone(found[report.Deleted])
	slices.Reverse(found[report.Deleted])
	return found.Format(report.Past)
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
	folders := slices.DeleteFunc(slices.Clone(s.folders), func(f *folder) bool { return f.text() == "" })
	slices.SortStableFunc(folders, func(a, b *folder) int { return cmp.Compare(b.suspicion(), a.suspicion()) })
	var text strings.Builder
	var omitted []string
	for i, f := range folders {
		switch {
		case i >= shownFolders:
			omitted = append(omitted, f.name())
		case len(s.folders) == 1:
			fmt.Fprintf(&text, "kcmenv: what happened while the command ran\n%s\n", f.text())
		default:
			fmt.Fprintf(&text, "kcmenv: what happened in the clusters of %s\n%s\n", f.name(), f.text())
		}
	}
	if len(omitted) > 0 {
		fmt.Fprintf(&text, "kcmenv: for the reports of %s, run those tests by themselves\n", strings.Join(omitted, ", "))
	}
	return text.String()
}
