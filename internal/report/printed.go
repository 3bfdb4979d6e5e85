package report

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// printed holds the entries of a report that has been printed, so that they are not repeated.
type printed struct {
	test    scope.Test
	at      time.Time
	entries sets.Set[string]
}

// print returns the text of a report for the current test, or "" if all of it has been printed already.
func (w Window) print(r Report, current scope.Test) string {
	told, fresh := w.told(current), sets.New[string]()
	r = slices.DeleteFunc(slices.Clone(r), func(e Entry) bool { return told.Has(e.identity()) })
	if len(r) == 0 {
		return ""
	}
	for _, e := range r {
		fresh.Insert(e.identity())
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.printed = append(w.printed, printed{test: current, at: time.Now(), entries: fresh})
	if w.namespace != "" {
		return fmt.Sprintf("kcmenv: what happened in namespace %s during this test\n%s", w.namespace, r.Format(Short))
	}
	return "kcmenv: what happened during this test\n" + r.Format(Short)
}

// tally matches a count or a duration.
var tally = regexp.MustCompile(` \d[\d.]*(m?s| times)`)

// identity is an entry's text, without what grows from one report to the next.
func (e Entry) identity() string {
	if e.Topic == Operator {
		return tally.ReplaceAllString(e.Text, "")
	}
	return e.Text
}

// told returns the entries that have been printed for a test or its subtests since the
// window was opened.
func (w Window) told(test scope.Test) sets.Set[string] {
	w.mu.Lock()
	defer w.mu.Unlock()
	told := sets.New[string]()
	for _, p := range w.printed {
		if p.at.After(w.opened) && test.Contains(p.test) {
			told = told.Union(p.entries)
		}
	}
	return told
}

// Abridge removes from an explanation the lines that a report has already printed.
func (w Window) Abridge(explanation string, current scope.Test) string {
	told, lines := w.told(current), strings.Split(explanation, "\n")
	kept := slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return told.Has(strings.TrimSpace(line)) })
	if len(kept) < len(lines) {
		kept = append(kept, fmt.Sprintf("  see %q above", titles[Stuck]))
	}
	return strings.Join(kept, "\n")
}
