package report

import (
	"context"
	"fmt"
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

// Report returns what happened in the window, or "" if all of it has already been reported.
// current is the test that the report is printed for.
func (w Window) Report(ctx context.Context, current scope.Test) string {
	return w.print(w.gather(ctx), current)
}

func (w Window) print(r Report, current scope.Test) string {
	told, fresh := w.told(current), sets.New[string]()
	for topic := range Topic(len(titles)) {
		r[topic] = slices.DeleteFunc(r[topic], func(entry Entry) bool {
			defer fresh.Insert(entry.Text)
			return told.Has(entry.Text) || fresh.Has(entry.Text)
		})
	}
	text := r.Format(Short)
	if text == "" {
		return ""
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.printed = append(w.printed, printed{test: current, at: time.Now(), entries: fresh})
	if w.namespace != "" {
		return fmt.Sprintf("kcmenv: what happened in namespace %s during this test\n%s", w.namespace, text)
	}
	return "kcmenv: what happened during this test\n" + text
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
