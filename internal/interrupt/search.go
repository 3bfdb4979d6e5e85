package interrupt

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// A search makes up to firstRuns undisturbed runs to get two that end alike. It goes on to noiseRuns
	// before it believes a difference in a value, since one with few choices can agree by chance.
	firstRuns, noiseRuns = 5, 10
	// attempts is how often a case is run to place its fault, and to see a finding again.
	attempts = 3

	progressPause = 5 * time.Second
)

var (
	errDeadline    = errors.New("the test's deadline is near; give go test a longer -timeout, or split the scenario")
	errUndisturbed = errors.New("the scenario must pass undisturbed before any fault is tried")
)

// A search is the state of one Job.
type search struct {
	Job
	ignores outcome.Ignores
	nodes   []corev1.Node
	secrets outcome.Secrets

	// told is when the progress was last logged. longest is the time of the longest run.
	began, told time.Time
	longest     time.Duration
	// slowest is the time of the longest reconcile in the first runs.
	slowest time.Duration
	// blind is set once a run has begun with the test already failed.
	blind bool

	plan plan
	// The plan comes from the first plannedFrom of the undisturbed runs. A run that misses its write is one too.
	undisturbed []*result
	plannedFrom int
	trials      []*trial
	// dismissed names the fields that differed in a case, and then in an undisturbed run too.
	dismissed []string
}

// A trial is what has become of one case.
type trial struct {
	planned
	// runs holds those in which the fault was placed. missed is set if it never was.
	runs   []*result
	missed bool
}

func (t *trial) untried() bool { return len(t.runs) == 0 && !t.missed }

// explore makes all the runs. It returns an error if it has to stop early.
func (s *search) explore(ctx context.Context) error {
	s.T.Helper()
	for _, stage := range []func(context.Context) error{s.establishNorm, s.checkIgnores, s.makePlan, s.tryAll, s.ruleOutNoise, s.repeatFindings} {
		if err := stage(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *search) establishNorm(ctx context.Context) error {
	s.T.Helper()
	for len(s.undisturbed) < firstRuns {
		if err := s.runUndisturbed(ctx); err != nil {
			return err
		}
		last := s.undisturbed[len(s.undisturbed)-1]
		s.slowest = max(s.slowest, last.slowest)
		if last.trouble != nil {
			return errUndisturbed
		}
		if len(s.norm().Typical) > 1 {
			return nil
		}
	}
	return fmt.Errorf("no two of %d undisturbed runs have made the same objects, so no fault can be judged", firstRuns)
}

// checkIgnores comes after the first runs, since the scenario may install a kind.
func (s *search) checkIgnores(ctx context.Context) error {
	api, err := s.subject().Client.Discover(ctx)
	if err != nil {
		return err
	}
	for _, ignore := range s.ignores {
		written := slices.ContainsFunc(s.undisturbed[0].writes, func(w write) bool { return w.kind.Kind == ignore.Kind })
		if written || slices.ContainsFunc(api.Kinds, func(kind kube.Kind) bool { return kind.Name == ignore.Kind }) {
			continue
		}
		cure := `begin with a kind, as in "Database.status.lastError"`
		for _, kind := range api.Kinds {
			if strings.EqualFold(kind.Name, ignore.Kind) || strings.EqualFold(kind.Resource, ignore.Kind) {
				cure = fmt.Sprintf("did you mean %q?", kind.Name)
			}
		}
		return fmt.Errorf("cannot ignore %q, because there is no such kind; %s", ignore.Kind, cure)
	}
	return nil
}

func (s *search) makePlan(context.Context) error {
	norm := s.norm()
	s.plan, s.plannedFrom = plan{words: norm.Words}, len(s.undisturbed)
	var ids []string
	for _, c := range s.plan.cases(s.typical(norm)) {
		ids = append(ids, c.ID())
		if c.ID() == s.Only || s.Only == "" && !c.merged {
			s.trials = append(s.trials, &trial{planned: c})
		}
	}
	switch {
	case len(ids) == 0:
		return errors.New("the operator makes no writes in this scenario, so it tests nothing; " +
			"create the operator's objects in the namespace that the scenario gets, and have the operator write with the manager's client")
	case len(s.trials) == 0:
		return fmt.Errorf("KCM_INTERRUPT names %q, which is no case of this scenario; run only the test that printed it, or choose from:\n%s",
			s.Only, printable.Indent(strings.Join(ids, "\n")))
	default:
		return nil
	}
}

func (s *search) typical(norm outcome.Norm) (runs []*result) {
	sound := s.sound()
	for _, i := range norm.Typical {
		runs = append(runs, sound[i])
	}
	return runs
}

func (s *search) tryAll(ctx context.Context) error {
	s.T.Helper()
	for i, t := range s.trials {
		if time.Since(s.told) > progressPause {
			s.told = time.Now()
			s.T.Logf("kcmtest.Interrupt: %d of %d cases tried in %s", i, len(s.trials), time.Since(s.began).Round(time.Second))
		}
		if err := s.try(ctx, t); err != nil {
			return err
		}
	}
	return nil
}

// try runs a case until its fault has been placed.
func (s *search) try(ctx context.Context, t *trial) error {
	s.T.Helper()
	for attempt := 1; attempt <= attempts; attempt++ {
		r, err := s.run(ctx, s.plan.aim(t.Case, s.sound(), attempt < attempts), t.sentence())
		switch {
		case r == nil:
		case r.placed:
			t.runs = append(t.runs, r)
			return err
		default:
			s.undisturbed = append(s.undisturbed, r)
		}
		if err != nil {
			return err
		}
	}
	t.missed = len(t.runs) == 0
	return nil
}

func (s *search) ruleOutNoise(ctx context.Context) error {
	s.T.Helper()
	suspects := s.differingValues()
	left := suspects
	for len(left) > 0 && len(s.undisturbed) < noiseRuns {
		if err := s.runUndisturbed(ctx); err != nil {
			return err
		}
		left = s.differingValues()
	}
	for place, field := range suspects {
		if left[place] == "" {
			s.dismissed = append(s.dismissed, field)
		}
	}
	return nil
}

func (s *search) repeatFindings(ctx context.Context) error {
	s.T.Helper()
	if s.Only != "" {
		return nil
	}
	for _, f := range s.findings() {
		if len(f.trials) == 0 || !f.canRepeat() {
			continue
		}
		for attempt := range attempts {
			t := f.trials[attempt%len(f.trials)]
			if err := s.try(ctx, t); err != nil {
				return err
			}
			if s.repeats(s.norm(), t) {
				break
			}
		}
	}
	return nil
}

func (s *search) runUndisturbed(ctx context.Context) error {
	s.T.Helper()
	r, err := s.run(ctx, nil, "nothing disturbs the operator")
	if r != nil {
		s.undisturbed = append(s.undisturbed, r)
	}
	return err
}

// run makes one run, unless time is short. There is a result along with an error if only the clean-up has failed.
func (s *search) run(ctx context.Context, aim *target, sentence string) (*result, error) {
	s.T.Helper()
	if deadline, limited := ctx.Deadline(); limited && time.Until(deadline) < 2*s.longest {
		return nil, errDeadline
	}
	namespace, failed := s.NewName(), s.T.Failed()
	// A test cannot show that it has failed once more, so its reader must see which run a message is from.
	s.blind = s.blind || failed
	switch {
	case s.Only != "":
		s.T.Logf("kcmtest.Interrupt: in the next run, in namespace %s, %s", namespace, sentence)
	case failed && aim != nil:
		s.T.Logf("kcmtest.Interrupt: next, %s", aim.ID())
	case failed:
		s.T.Logf("kcmtest.Interrupt: next, an undisturbed run")
	}
	began := time.Now()
	r, err := newRun(s, namespace, aim).perform(ctx)
	if !failed && s.T.Failed() {
		s.T.Logf("kcmtest.Interrupt: that was the run in namespace %s, in which %s", namespace, sentence)
	}
	if r == nil && ctx.Err() != nil {
		return nil, fmt.Errorf("%w\nOr does the scenario hang if %s? That run was cut short after %s, and the longest before it took %s",
			errDeadline, sentence, operator.Span(began), s.longest.Round(100*time.Millisecond))
	}
	if r != nil {
		s.longest = max(s.longest, r.took)
	}
	return r, err
}

// sound returns the undisturbed runs that have come to their end.
func (s *search) sound() []*result {
	return slices.DeleteFunc(slices.Clone(s.undisturbed), func(r *result) bool { return r.trouble != nil })
}

func (s *search) disturbed() (runs []*result) {
	for _, t := range s.trials {
		runs = append(runs, t.runs...)
	}
	return runs
}

func (s *search) norm() outcome.Norm {
	outcomes := func(runs []*result) (all []outcome.Outcome) {
		for _, r := range runs {
			all = append(all, r.Outcome)
		}
		return all
	}
	return outcome.NormOf(outcomes(s.sound()), outcomes(s.disturbed()))
}
