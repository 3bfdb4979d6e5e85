package standin

import (
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/report"
)

func TestSummary(t *testing.T) {
	type note struct {
		folder string
		topic  report.Topic
		texts  string
	}
	const one, of = "kcmenv: what happened while the command ran ", "kcmenv: what happened in the clusters of "
	for name, test := range map[string]struct {
		notes []note
		want  string
	}{
		"nothing happened": {[]note{{"/a", report.Deleted, ""}}, ""},
		"the last deletion comes first": {
			[]note{{"/a", report.Deleted, "early"}, {"/a", report.Deleted, "late"}}, one + "What the controllers deleted: late early",
		},
		"one cluster's chain is whole": {[]note{{"/a", report.Stuck, "1 2 3 4 5 6 7 8 9"}}, one + "What was stuck at the end: 1 2 3 4 5 6 7 8 9"},
		"what every cluster says":      {[]note{{"/a", report.Unknown, "x"}, {"/a", report.Unknown, "x"}}, one + "What is not known: x"},
		"the likeliest folders come first, and the rest are named": {
			[]note{{"/a", report.Deleted, "x"}, {"/b", report.Unready, "x"}, {"/c", report.Stuck, "x"}, {"/d", report.Habits, "x"}, {"/quiet", report.Deleted, ""}},
			of + "/d Habits that a real garbage collector breaks: x " + of + "/c What was stuck at the end: x " + of + "/b What was not ready at the end: x " +
				"kcmenv: for the reports of /a, run those tests by themselves",
		},
	} {
		var s summary
		for _, n := range test.notes {
			found := report.Report{}
			found.Add(n.topic, strings.Fields(n.texts)...)
			s.add(n.folder, found)
		}
		if got := strings.Join(strings.Fields(s.String()), " "); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
