package report

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

func numbered(count int) (entries []Entry) {
	for i := range count {
		entries = append(entries, Entry{Text: fmt.Sprint(i)})
	}
	return entries
}

func oneLine(text string) string { return strings.Join(strings.Fields(text), " ") }

func TestFormat(t *testing.T) {
	for name, test := range map[string]struct {
		report Report
		style  Style
		want   string
	}{
		"nothing":          {Report{Stuck: nil}, Short, ""},
		"causes first":     {Report{Deleted: numbered(1), Refused: numbered(1)}, Short, "What RBAC refused: 0 What the controllers deleted: 0"},
		"cut short":        {Report{Warnings: numbered(9)}, Short, "Warning Events: 0 1 2 3 4 and 4 more"},
		"whole":            {Report{Warnings: numbered(9)}, Whole, "Warning Events: 0 1 2 3 4 5 6 7 8"},
		"a chain is whole": {Report{Stuck: numbered(9)}, Short, "What is stuck: 0 1 2 3 4 5 6 7 8"},
		"past":             {Report{Stuck: numbered(9)}, Past, "What was stuck at the end: 0 1 2 3 4 and 4 more"},
		"each cure once":   {Report{Races: {{"a", "wait"}, {"b", "wait"}}}, Short, titles[Races] + ": a Cure: wait b"},
	} {
		if got := oneLine(test.report.Format(test.style)); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestAShortReportHasEveryTopicAndFitsOnAScreen(t *testing.T) {
	r := Report{}
	for topic := range Topic(len(titles)) {
		r[topic] = numbered(100)
	}
	r[Stuck] = numbered(briefLines)
	text := r.Format(Short)
	if sections, lines := strings.Count(text, ":\n"), strings.Count(text, "\n"); sections != len(titles) || lines > 55 {
		t.Errorf("got %d sections in %d lines:\n%s", sections, lines, text)
	}
}

func TestNothingIsPrintedTwiceForATest(t *testing.T) {
	w := Window{Builder: &Builder{}}
	for _, step := range []struct{ test, found, want string }{
		{"Test/first", "a a", "a"},
		{"Test/first", "a b", "b"},
		{"Test/second", "a", "a"},
		{"Test", "a b c", "c"},
		{"Test", "a b c", ""},
	} {
		r := Report{}
		r.Add(Stuck, strings.Fields(step.found)...)
		if _, got, _ := strings.Cut(w.print(r, scope.Test{Name: step.test}), titles[Stuck]+":"); oneLine(got) != step.want {
			t.Errorf("%+v: got %q", step, got)
		}
	}
	if got := oneLine(w.Abridge("still there:\n  a\n  d", scope.Test{Name: "Test"})); got != `still there: d see "What is stuck" above` {
		t.Errorf("got the explanation %q", got)
	}
}

func TestAWindowKeepsToItsTest(t *testing.T) {
	for name, test := range map[string]struct {
		window  Window
		foreign bool
		want    string
	}{
		"a test":                 {Window{test: scope.Test{Name: "A"}}, false, "default a"},
		"a subtest":              {Window{test: scope.Test{Name: "A/sub"}}, false, "default a a-sub"},
		"a spec that runs alone": {Window{test: scope.Test{Name: "C", Alone: true}}, false, "default a a-sub ab"},
		"one namespace":          {Window{test: scope.Test{Name: "A"}, namespace: "a"}, false, "a"},
		"on a foreign cluster":   {Window{test: scope.Test{Name: "A"}}, true, "a"},
	} {
		w := test.window
		w.Builder = &Builder{Cluster: explain.Cluster{Foreign: test.foreign}, Namespaces: scope.NewNamespaces(func() []string { return []string{"another-suites"} })}
		for namespace, owner := range map[string]string{"a": "A", "a-sub": "A/sub", "ab": "AB", "ended": "A"} {
			w.Namespaces.Add(namespace, scope.Test{Name: owner})
		}
		w.Namespaces.End("ended")
		var got []string
		for _, namespace := range []string{"default", "a", "a-sub", "ab", "ended", "another-suites"} {
			if w.covers(namespace) {
				got = append(got, namespace)
			}
		}
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s: covers %q, want %q", name, got, test.want)
		}
		if !w.coversDenial(rbac.Denial{User: "system:serviceaccount:system:operator"}) || w.coversDenial(rbac.Denial{User: "system:serviceaccount:ended:operator"}) {
			t.Errorf("%s: a cluster-wide denial must be covered, unless its account was another test's", name)
		}
	}
}
