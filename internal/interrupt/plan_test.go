package interrupt

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
)

// counted returns a run whose operator writes each count to a status, in step 2.
func counted(counts ...string) *result {
	r := &result{Outcome: outcome.Outcome{Masks: outcome.NewMasks("own", time.Now(), nil), Objects: []outcome.Object{{Name: "db"}}}}
	for _, count := range counts {
		r.writes = append(r.writes, write{
			step: 2, verb: "patch", ref: audit.Ref{Resource: "carts", Subresource: "status", Namespace: "own", Name: "db"},
			result: []outcome.Field{{Path: "db", Text: count}},
		})
	}
	return r
}

func planOf(runs []*result) plan {
	return plan{words: outcome.Learn([]outcome.Outcome{runs[0].Outcome}, nil)}
}

func TestOnlyTheWritesThatEveryRunMakesArePlanned(t *testing.T) {
	runs := []*result{counted("0", "1", "2", "3"), counted("0", "3")}
	var ids []string
	for _, c := range planOf(runs).cases(runs) {
		if c.fault == crash && !c.merged {
			ids = append(ids, c.ID())
		}
	}
	if want := []string{"crash:step2:patch:carts/status:db:1", "crash:step2:patch:carts/status:db"}; !slices.Equal(ids, want) {
		t.Errorf("got %q, want %q", ids, want)
	}
}

func TestTheLastWriteIsFoundAgain(t *testing.T) {
	for name, test := range map[string]struct {
		undisturbed []*result
		byContent   bool
		run         *result
		want        int
	}{
		"after more writes":      {[]*result{counted("0", "3"), counted("0", "3")}, true, counted("0", "1", "2", "3"), 3},
		"after fewer":            {[]*result{counted("0", "1", "3"), counted("0", "2", "3")}, true, counted("3"), 0},
		"like an earlier one":    {[]*result{counted("on", "off", "on"), counted("on", "off", "on")}, true, counted("on", "off", "on"), 2},
		"if its content has not": {[]*result{counted("0", "a"), counted("0", "a")}, false, counted("0", "b"), 1},
	} {
		t.Run(name, func(t *testing.T) {
			p := planOf(test.undisturbed)
			aim := p.aim(Case{fault: crash, series: p.seriesOf(test.run.Masks, test.run.writes[0])}, test.undisturbed, test.byContent)
			got := 0
			for got < len(test.run.writes) && !aim.matches(test.run.Masks, test.run.writes[got], test.run.writes[:got]) {
				got++
			}
			if got != test.want {
				t.Errorf("write %d gets the fault, want %d", got, test.want)
			}
		})
	}
}

func TestNoShellNeedsAnIDQuoted(t *testing.T) {
	id := Case{fault: staleCache, series: series{step: 1, verb: "create", resource: "roles", object: "a b'$*\n"}}.ID()
	if id != "stale-cache:step1:create:roles:a_b____" {
		t.Errorf("got %q", id)
	}
}

func TestAStoryStaysShort(t *testing.T) {
	r := counted(strings.Split(strings.Repeat("x", 100), "")...)
	r.writes[40].faulted = true
	const line = "the operator patches the status of carts db"
	if got, want := r.story(), []string{line + ", 40 times", line + "   <-- the fault", line + ", 59 times"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
	for i := range r.writes {
		r.writes[i].byTest = i%2 == 1
	}
	if got := r.story(); len(got) != 2*writesAround+3 || !strings.HasSuffix(got[1+writesAround], "the fault") {
		t.Errorf("got %q, want the writes around the fault", got)
	}
}
