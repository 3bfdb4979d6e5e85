package standin

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// A summary is what the API servers' stand-ins have reported.
type summary struct {
	// folders holds their launchers' working directories.
	folders sets.Set[string]
	order   []source
	found   map[source]report.Report
}

// A source is one key of one stand-in.
type source struct {
	standIn     int
	folder, key string
}

func newSummary() summary {
	return summary{folders: sets.New[string](), found: map[source]report.Report{}}
}

func (s *summary) set(from source, found report.Report) {
	if _, known := s.found[from]; !known {
		s.order = append(s.order, from)
	}
	s.found[from] = found
}

// report returns all the findings, the latest first. If they come from several folders, each names its own.
func (s *summary) report() (all report.Report) {
	for _, from := range slices.Backward(s.order) {
		for _, e := range s.found[from] {
			if s.folders.Len() > 1 {
				e.Text = fmt.Sprintf("[%s] %s", folderName(from.folder), e.Text)
			}
			all = append(all, e)
		}
	}
	return all
}

// folderName returns a folder's path, relative to the working directory if it is inside that.
func folderName(path string) string {
	here, _ := os.Getwd() // Without it, the whole path is shown.
	if relative, err := filepath.Rel(here, path); err == nil && filepath.IsLocal(relative) {
		return printable.Name(relative)
	}
	return printable.Name(path)
}

// text returns the report, or "" if nothing happened. If that leaves anything out, text writes all of
// it to a new file in dir, which is the temporary folder if it is "".
func (s *summary) text(dir string) string {
	const headline = "kcmenv: what happened while the command ran, with the likeliest causes first\n"
	all := s.report()
	if len(all) == 0 {
		return ""
	}
	brief, uncut := all.Format(report.Summary), all.Format(report.Uncut)
	if sameLines(brief, uncut) {
		return headline + brief + "\n"
	}
	path, err := writeNew(dir, cure.ForShell(headline+uncut+"\n"))
	if err != nil {
		return fmt.Sprintf("%s%s\nkcmenv: the uncut report could not be written: %v\n", headline, brief, err)
	}
	return fmt.Sprintf("%s%s\nkcmenv: the uncut report is in %s\n", headline, brief, path)
}

func sameLines(a, b string) bool {
	return sets.New(strings.Split(a, "\n")...).Equal(sets.New(strings.Split(b, "\n")...))
}

func writeNew(dir, text string) (path string, _ error) {
	file, err := os.CreateTemp(dir, "kcmenv-report-*.txt")
	if err != nil {
		return "", err
	}
	_, err = file.WriteString(text)
	return file.Name(), errors.Join(err, file.Close())
}
