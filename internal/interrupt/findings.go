package interrupt

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/outcome"
)

// A verdict is what is wrong with one run.
type verdict struct {
	run         *result
	differences []outcome.Difference
}

func (v verdict) passes() bool { return v.run.trouble == nil && len(v.differences) == 0 }

func (s *search) judge(norm outcome.Norm, r *result) verdict {
	v := verdict{run: r}
	// A scenario that has stopped half way differs in all that it had yet to do.
	if model := s.undisturbed[0]; r.trouble == nil || !r.trouble.ofOperator && r.steps == model.steps && r.testWrites() == model.testWrites() {
		v.differences = norm.Compare(r.Outcome, &s.secrets)
	}
	return v
}

func (r *result) testWrites() int {
	return len(slices.DeleteFunc(slices.Clone(r.writes), func(w write) bool { return !w.byTest }))
}

var numberPattern = regexp.MustCompile(`[0-9.]+`)

// signature is the same for verdicts in which the same things differ and, if it is detailed, in the same way.
func (v verdict) signature(words outcome.Vocabulary, detailed bool) string {
	var parts []string
	for _, d := range v.differences {
		parts = append(parts, d.Place)
		if detailed {
			parts = append(parts, d.Detail)
		}
	}
	if len(parts) > 0 || v.run.trouble == nil {
		return strings.Join(parts, "\n")
	}
	// The later lines of an error are about the moment at which it was made.
	lines := strings.SplitN(v.run.trouble.text, "\n", 3)
	text := words.Blur(v.run.Masks, numberPattern.ReplaceAllString(v.run.Masks.Apply(strings.Join(lines[:min(len(lines), 2)], "\n")), ""))
	return fmt.Sprint(v.run.steps, " ", text)
}

// A finding is the cases that have ended wrongly in the same way.
type finding struct {
	// verdict is that of the first.
	verdict
	// trials is empty if it was an undisturbed run.
	trials []*trial
}

// canRepeat reports whether the finding would show a second time.
func (f finding) canRepeat() bool { return len(f.differences) > 0 || !f.run.trouble.soft }

// findings returns those of the runs so far, with those of undisturbed runs first.
func (s *search) findings() (all []finding) {
	if len(s.undisturbed) == 0 {
		return nil
	}
	if len(s.sound()) == 0 {
		return []finding{{verdict: verdict{run: s.undisturbed[0]}}}
	}
	norm, indexes := s.norm(), map[string]int{}
	add := func(v verdict, t *trial) {
		signature := fmt.Sprint(t == nil, v.signature(norm.Words, true))
		if _, known := indexes[signature]; !known {
			indexes[signature], all = len(all), append(all, finding{verdict: v})
		}
		if f := &all[indexes[signature]]; t != nil {
			f.trials = append(f.trials, t)
		}
	}
	typical := s.typical(norm)
	for _, r := range s.undisturbed {
		if !slices.Contains(typical, r) {
			add(s.judge(norm, r), nil)
		}
	}
	for _, t := range s.trials {
		if wrong := s.wrongRuns(norm, t); len(wrong) > 0 {
			add(wrong[0], t)
		}
	}
	return all
}

// differingValues names, by their places, the fields that differ in some finding.
func (s *search) differingValues() map[string]string {
	fields := map[string]string{}
	for _, f := range s.findings() {
		for _, d := range f.differences {
			if d.Field != "" {
				fields[d.Place] = d.Field
			}
		}
	}
	return fields
}

func (s *search) wrongRuns(norm outcome.Norm, t *trial) (wrong []verdict) {
	for _, r := range t.runs {
		if v := s.judge(norm, r); !v.passes() {
			wrong = append(wrong, v)
		}
	}
	return wrong
}

// repeats reports whether a case has gone wrong in the same place twice.
func (s *search) repeats(norm outcome.Norm, t *trial) bool {
	wrong := s.wrongRuns(norm, t)
	return len(wrong) > 1 && slices.ContainsFunc(wrong[1:], func(v verdict) bool {
		return v.signature(norm.Words, false) == wrong[0].signature(norm.Words, false) || v.overlaps(wrong[0])
	})
}

func (v verdict) overlaps(other verdict) bool {
	return slices.ContainsFunc(v.differences, func(d outcome.Difference) bool {
		return slices.ContainsFunc(other.differences, func(o outcome.Difference) bool { return o.Place == d.Place })
	})
}

// dependsOnTiming reports whether the operator makes a case's write in some runs and not in others, and has not
// just stopped making it. An operator that is behind skips a status that no longer holds.
func (s *search) dependsOnTiming(t *trial) bool {
	later := slices.Concat(s.undisturbed[s.plannedFrom:], s.disturbed())
	return t.example.ref.Subresource == "status" || s.ignores.Kind(t.example.kind) || slices.ContainsFunc(later, func(r *result) bool {
		return len(s.plan.writesOf(t.series, r.Masks, r.writes)) >= max(t.nth, 1)
	})
}
