package interrupted_test

import (
	"errors"
	"slices"
	"testing"
)

// A bug is a small operator with one mistake, and the same one without it. A model wrote them all.
type bug struct {
	name string
	// The subject has no reconcile of its own.
	subject
	reconcile func(p *pass, fixed bool) error
	// hears is set if the fix is to hear of every change.
	hears bool
	// want holds parts of the report.
	want []string
}

func (b bug) fixture(t *testing.T, fixed bool) *fixture {
	s := b.subject
	s.reconcile = func(p *pass) error { return b.reconcile(p, fixed) }
	s.deaf = s.deaf && (!fixed || !b.hears)
	return newFixture(t, s)
}

func TestEachBugIsFound(t *testing.T) {
	for _, b := range slices.Concat(publicBugs, ownBugs) {
		t.Run(b.name, func(t *testing.T) {
			wantNone(t, b.fixture(t, false).wantFailure(b.want...), "a second time")
		})
	}
}

func TestNoFixRaisesAnAlarm(t *testing.T) {
	for _, b := range slices.Concat(publicBugs, ownBugs) {
		t.Run(b.name, func(t *testing.T) { b.fixture(t, true).wantPass() })
	}
}

// CI runs this on the newest controller-runtime too, whose queues and informers work differently.
func TestDriftInFaults(t *testing.T) {
	newFixture(t, subject{reconcile: func(p *pass) error {
		return errors.Join(forgetSecondSecret(p), oneJob(p, false))
	}}).wantFailure("KCM_INTERRUPT=crash:step1:create:secrets:db-ssl\n", "KCM_INTERRUPT=stale-cache:step1:create:jobs.batch:backup-_\n")
}
