package report

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func numbered(topic Topic, count int) (r Report) {
	for i := range count {
		r = append(r, Entry{Topic: topic, Text: fmt.Sprint(int(topic), ".", i)})
	}
	return r
}

// alike returns entries that have one cause.
func alike(topic Topic, cause string, count int) (r Report) {
	for i := range count {
		r = append(r, Entry{Topic: topic, Text: fmt.Sprint(cause, i), Cause: cause})
	}
	return r
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestFormat(t *testing.T) {
	const deleted, stuck, unready = "What the controllers deleted: ", "What is stuck: ", "What is not ready: "
	for name, test := range map[string]struct {
		report Report
		style  Style
		want   string
	}{
		"nothing":          {nil, Short, ""},
		"by topic":         {slices.Concat(entries(Deleted, "a"), entries(Stuck, "b")), Short, stuck + "b " + deleted + "a"},
		"evidence first":   {slices.Concat(entries(Stuck, "a"), entries(Deleted, "b"), entries(Deleted, "c").with(Hurt)), Short, deleted + "c " + stuck + "a " + deleted + "b"},
		"each text once":   {slices.Concat(entries(Stuck, "a"), entries(Unready, "b"), entries(Unready, "b").with(Hurt)), Short, unready + "b " + stuck + "a"},
		"cut short":        {entries(Deleted, strings.Fields("a b c d e f g h i")...), Short, deleted + "a b c d e and 4 more"},
		"whole":            {alike(Deleted, "a", 7), Whole, deleted + "a0 a1 a2 a3 a4 a5 a6"},
		"a chain is whole": {alike(Stuck, "a", 7), Short, stuck + "a0 a1 a2 a3 a4 a5 a6"},
		"a rare cause is not crowded out": {
			slices.Concat(alike(Deleted, "a", 9), alike(Deleted, "b", 9), alike(Deleted, "c", 1)), Short,
			deleted + "a0 a1 (and 7 more like this) b0 b1 (and 7 more like this) c0",
		},
		"a summary has examples where there is evidence": {
			slices.Concat(alike(Unready, "a", 3), alike(Unready, "b", 4)[2:], alike(Unready, "b", 2).with(Hurt)), Summary,
			unready + "b0 b1 (and 2 more like this) a0 (and 2 more like this)",
		},
		"each cure once": {Report{{Topic: Stuck, Text: "a", Cure: "wait"}, {Topic: Stuck, Text: "b", Cure: "wait"}}, Short, stuck + "a Cure: wait b"},
	} {
		if got := oneLine(test.report.Format(test.style)); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestAShortReportHasEveryTopicAndFitsOnAScreen(t *testing.T) {
	r := numbered(Stuck, briefLines)
	for topic := range Topic(len(titles)) {
		if topic != Stuck {
			r = append(r, numbered(topic, 100)...)
		}
	}
	text := r.Format(Short)
	if sections, lines := strings.Count(text, ":\n"), strings.Count(text, "\n"); sections != len(titles) || lines > 55 {
		t.Errorf("got %d sections in %d lines:\n%s", sections, lines, text)
	}
}

func TestASummaryLeavesOutNoCause(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 100 {
		var r Report
		causes := 1 + random.IntN(60)
		for cause := range causes {
			r = append(r, alike(Topic(random.IntN(len(titles))), fmt.Sprintf("<%d>", cause), 1+random.IntN(30)).with(Evidence(random.IntN(int(Hurt)+1)))...)
		}
		random.Shuffle(len(r), func(i, j int) { r[i], r[j] = r[j], r[i] })
		text := r.Format(Summary)
		for cause := range causes {
			if shown := strings.Count(text, fmt.Sprintf("<%d>", cause)); shown == 0 || shown > mostExamples {
				t.Fatalf("cause %d is shown %d times in:\n%s", cause, shown, text)
			}
		}
	}
}

func TestOnlyAnUncutReportHasALongLineWhole(t *testing.T) {
	r := entries(Warnings, strings.Repeat("long ", 80000))
	for _, style := range []Style{Short, Summary, Whole, Uncut} {
		if text := r.Format(style); (len(text) > 1100) != (style == Uncut) || strings.Contains(text, "bytes cut") == (style == Uncut) {
			t.Errorf("style %d gave %d bytes", style, len(text))
		}
	}
}

func TestObjectsWithTheSameTroubleShareACause(t *testing.T) {
	r := objectEntries(Unready,
		`Pod a/web-0: Pending; secret "one" not found`,
		`Pod b/db-1 and 2 more: Pending; secret "two \" too" not found`,
		`Pod a/web-0: Pending; configmap "one" not found`,
	)
	if r[0].Cause != r[1].Cause || r[0].Cause == r[2].Cause {
		t.Errorf("got the causes %q, %q and %q", r[0].Cause, r[1].Cause, r[2].Cause)
	}
}

func TestManyUnlistedKindsShareALine(t *testing.T) {
	failures := slices.Repeat([]kube.ListError{{Kind: kube.PodKind(), Err: errors.New("no etcd")}}, 58)
	if lines := unlisted(failures); len(lines) != 1 || !strings.Contains(lines[0], "58 kinds") || len(unlisted(failures[:2])) != 2 {
		t.Errorf("got %q", lines)
	}
}
