package standin

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/report"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestSummary(t *testing.T) {
	type note struct {
		standIn           int
		folder, key, text string
	}
	for name, test := range map[string]struct {
		notes []note
		want  string
	}{
		"nothing happened":       {[]note{{1, "/a", "x", ""}}, ""},
		"the latest comes first": {[]note{{1, "/a", "x", "early"}, {1, "/a", "y", "late"}}, "late early"},
		"a key is replaced":      {[]note{{1, "/a", "x", "old"}, {1, "/a", "y", "taken back"}, {1, "/a", "x", "new"}, {1, "/a", "y", ""}}, "new"},
		"keys are a stand-in's":  {[]note{{1, "/a", "x", "one"}, {2, "/a", "x", "two"}, {3, "/a", "x", "two"}}, "two one"},
		"every folder is named":  {[]note{{1, "/a", "x", "1"}, {2, "/b", "x", "2"}, {3, "/c", "x", "3"}, {4, "/d", "x", "4"}}, "[/d] 4 [/c] 3 [/b] 2 [/a] 1"},
	} {
		s, dir := newSummary(), t.TempDir()
		for _, n := range test.notes {
			var found report.Report
			if n.text != "" {
				found = report.Report{{Topic: report.Deleted, Text: n.text}}
			}
			s.folders.Insert(n.folder)
			s.set(source{standIn: n.standIn, folder: n.folder, key: n.key}, found)
		}
		_, got, _ := strings.Cut(s.text(dir), "deleted:")
		if got = strings.Join(strings.Fields(got), " "); got != test.want || len(kit.Entries(t, dir)) > 0 {
			t.Errorf("%s: got %q, want %q and no file", name, got, test.want)
		}
	}
}

func TestWhatASummaryCutsIsInAFile(t *testing.T) {
	s, dir := newSummary(), t.TempDir()
	for i := range 3 {
		s.set(source{key: fmt.Sprint(i)}, report.Report{{Topic: report.Deleted, Text: fmt.Sprint("child-", i), Cause: "the same"}})
	}
	text := s.text(dir)
	path := filepath.Join(dir, kit.Entries(t, dir)[0])
	kit.WantText(t, text, "child-2 (and 2 more like this)\n", "the uncut report is in "+path+"\n")
	kit.WantText(t, kit.ReadFile(t, path), "child-0", "child-1", "child-2")
	kit.WantText(t, s.text(filepath.Join(dir, "missing")), "child-2", "could not be written")
}
