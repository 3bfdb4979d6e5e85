package interrupt

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// These limit how much of a report is spelled out.
const (
	mostFindings, mostDifferences, mostCases = 8, 12, 8
	// writesAround is the number of writes before the fault, and after it.
	writesAround = 6
)

// conclude returns the report as an error, unless there is nothing wrong. stopped is why the search has ended early, or nil.
func (s *search) conclude(stopped error) error {
	s.T.Helper()
	findings := s.findings()
	tested := len(s.disturbed()) > 0
	unplaced := s.filter(func(t *trial) bool { return t.missed && (!tested || !s.dependsOnTiming(t)) })
	merged := s.filter(func(t *trial) bool { return t.missed && !slices.Contains(unplaced, t) })

	var parts []string
	if len(s.trials) > 0 {
		parts = append(parts, s.summary(findings))
	}
	if stopped != nil {
		parts = append(parts, s.secrets.Hide(stopped.Error()))
	}
	for _, f := range findings[:min(len(findings), mostFindings)] {
		parts = append(parts, s.describe(f))
	}
	if len(findings) > mostFindings {
		var first []*trial
		for _, f := range findings[mostFindings:] {
			first = append(first, f.trials...)
		}
		parts = append(parts, listCases("These end differently in other ways:", first))
	}
	parts = append(parts,
		listCases(fmt.Sprintf("These faults could not be placed, because the operator did not make the write again in %d runs. Does it keep "+
			"something outside its setup function, or the scenario outside the cluster? If the write may come and go, ignore its kind.", attempts), unplaced),
		listCases("These faults could not be placed, and so are untested, because the operator makes the write only in some runs:", merged),
		listCases("These cases were not tried:", s.filter((*trial).untried)),
	)
	if len(s.dismissed) > 0 {
		parts = append(parts, "These fields differ in some cases, but also between undisturbed runs, and so do not count. If they are not random, a race is at work:\n"+
			printable.Indent(strings.Join(abridge(slices.Sorted(slices.Values(s.dismissed)), mostDifferences), "\n")))
	}
	if s.blind && len(s.trials) > 0 {
		parts = append(parts, "Once a test has failed, nothing shows that an Errorf has failed it again. Look above for the messages of the later runs.")
	}
	report := strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), "\n\n")
	if stopped != nil || len(findings) > 0 || len(unplaced) > 0 {
		return errors.New(report)
	}
	s.T.Logf("kcmtest.Interrupt: %s", report)
	return nil
}

func (s *search) filter(keep func(*trial) bool) []*trial {
	return slices.DeleteFunc(slices.Clone(s.trials), func(t *trial) bool { return !keep(t) })
}

func (s *search) summary(findings []finding) string {
	wrong := 0
	for _, f := range findings {
		wrong += len(f.trials)
	}
	placed, took := len(s.filter(func(t *trial) bool { return len(t.runs) > 0 })), time.Since(s.began).Round(100*time.Millisecond)
	if wrong == 0 {
		return fmt.Sprintf("%d of %d cases end as an undisturbed run does (%s)", placed, len(s.trials), took)
	}
	return fmt.Sprintf("%d of %d cases end differently than an undisturbed run (%s)", wrong, len(s.trials), took)
}

func listCases(heading string, trials []*trial) string {
	if len(trials) == 0 {
		return ""
	}
	var lines []string
	for _, t := range trials {
		lines = append(lines, t.sentence()+"\n  KCM_INTERRUPT="+t.ID())
	}
	return heading + "\n" + printable.Indent(strings.Join(abridge(lines, mostCases), "\n"))
}

func abridge(lines []string, most int) []string {
	if len(lines) <= most {
		return lines
	}
	return append(lines[:most:most], fmt.Sprintf("and %d more", len(lines)-most))
}

func (s *search) describe(f finding) string {
	var lines []string
	if f.run.trouble != nil {
		lines = append(lines, s.secrets.Hide(f.run.trouble.text))
	}
	var differences []string
	for _, d := range f.differences {
		differences = append(differences, d.Text)
	}
	lines = append(lines, abridge(differences, mostDifferences)...)
	if story := f.run.story(); len(story) > 0 {
		lines = append(lines, "The writes:", printable.Indent(strings.Join(story, "\n")))
	}
	if len(f.trials) == 0 {
		if len(s.sound()) > 0 {
			lines = append(lines, "The usual cause: "+raceCause)
		}
		return "In a run with no fault at all:\n" + printable.Indent(strings.Join(lines, "\n"))
	}

	first := f.trials[0]
	lines = append(lines, "The usual cause: "+usualCause(first.fault, f.verdict))
	if doubt := s.doubt(f); doubt != "" {
		lines = append(lines, doubt)
	}
	lines = append(lines, "To run only this case:", "  KCM_INTERRUPT="+first.ID())
	if len(f.trials) > 1 {
		lines = append(lines, listCases("It ends the same way if:", f.trials[1:]))
	}
	return fmt.Sprintf("If %s:\n%s", first.sentence(), printable.Indent(strings.Join(lines, "\n")))
}

// doubt says if a finding has not been seen a second time.
func (s *search) doubt(f finding) string {
	norm, repeats := s.norm(), 0
	for _, t := range f.trials {
		if s.repeats(norm, t) {
			return ""
		}
		repeats += len(t.runs) - 1
	}
	switch {
	case s.Only != "":
		return ""
	case repeats == 0:
		return "This was not run a second time."
	default:
		return fmt.Sprintf("This does not repeat: it was run again %s, and ended otherwise. So it needs a race, which may have nothing to do with the fault.", printable.Times(repeats))
	}
}

// story returns the writes around the fault, or the last ones if there is none.
func (r *result) story() (lines []string) {
	fault, last, repeats := -1, "", 0
	for _, w := range r.writes {
		line := w.line(r.Masks)
		if w.faulted {
			fault, line = len(lines), line+"   <-- the fault"
		}
		if line == last {
			repeats++
			lines[len(lines)-1] = line + ", " + printable.Times(repeats)
			continue
		}
		lines, last, repeats = append(lines, line), line, 1
	}
	from, to := fault-writesAround, fault+1+writesAround
	if fault < 0 {
		from, to = len(lines)-2*writesAround, len(lines)
	}
	lines = abridge(lines, to)
	if from > 1 {
		lines = slices.Replace(lines, 0, from, "...")
	}
	return lines
}
