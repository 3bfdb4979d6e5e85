package report

import (
	"strings"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

func TestNothingIsPrintedTwiceForATest(t *testing.T) {
	w := Window{Builder: &Builder{}}
	for _, step := range []struct{ test, found, want string }{
		{"Test/first", "a a", "a"},
		{"Test/first", "a b", "b"},
		{"Test/second", "a", "a"},
		{"Test", "a b c", "c"},
		{"Test", "a b c", ""},
	} {
		r := entries(Stuck, strings.Fields(step.found)...)
		if _, got, _ := strings.Cut(w.print(r, scope.Test{Name: step.test}), titles[Stuck]+":"); oneLine(got) != step.want {
			t.Errorf("%+v: got %q", step, got)
		}
	}
	for i, text := range []string{"it has failed 3 times in 1.5s", "it has failed 4 times in 2s"} {
		if got := w.print(entries(Operator, text), scope.Test{Name: "Test"}); (got == "") != (i > 0) {
			t.Errorf("the operator's failure number %d gave %q", i, got)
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
		w, log := test.window, audittest.New(t)
		w.Builder = &Builder{Cluster: explain.Cluster{Foreign: test.foreign, Record: deletions.NewRecord(log.Log, logging.New())}, Namespaces: scope.NewNamespaces(func() []string { return []string{"another-suites"} })}
		for namespace, owner := range map[string]string{"a": "A", "a-sub": "A/sub", "ab": "AB", "ended": "A"} {
			w.Namespaces.Add(namespace, scope.Test{Name: owner})
		}
		w.Namespaces.End("ended")
		log.Add(audittest.Done("test", "delete", "namespaces deleted-earlier"))
		w.opened = time.Now()
		var got []string
		for _, namespace := range []string{"default", "a", "a-sub", "ab", "ended", "another-suites", "deleted-earlier"} {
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
