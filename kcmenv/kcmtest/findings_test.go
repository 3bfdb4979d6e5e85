package kcmtest_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// report fails the user's test, ends it, and returns what it is told.
func (f *fixture) report() string {
	f.user.failed = true
	f.user.end()
	return f.wantFailure()
}

func (f *fixture) awaitRuns(n int32) {
	kit.Eventually(f.t, func() error { return kit.Unless(f.runs.Load() >= n, "there have been too few reconciles") })
}

// wantLine checks one line of a text, counted from 0.
func wantLine(t *testing.T, text string, n int, parts ...string) {
	t.Helper()
	kit.WantText(t, append(strings.Split(text, "\n"), "", "", "")[n], parts...)
}

func TestAReportLeadsWithTheOperatorsErrors(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		do      func(pass) error
		settles bool
		want    string
	}{
		"an error":         {func(pass) error { return errors.New("no\nlicence") }, false, `times to reconcile ConfigMap`},
		"a panic":          {func(pass) error { panic("no\nlicence") }, false, "has panicked"},
		"a terminal error": {func(pass) error { return reconcile.TerminalError(errors.New("no\nlicence")) }, true, "has given up on ConfigMap"},
		"one that teardown has cured": {func(p pass) error {
			if p.n < 3 {
				return errors.New("no\nlicence")
			}
			return nil
		}, true, "though a later reconcile succeeded"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			f.start(once(test.do))
			if test.settles {
				f.settle()
			} else {
				f.awaitRuns(3)
			}
			report := f.report()
			wantLine(t, report, 1, "What went wrong in the operator")
			wantLine(t, report, 2, `controller "c0"`, test.want, f.ns+"/it", `no\nlicence`)
		})
	}
}

func TestAReportLeavesOutLostRacesAndOtherTestsErrors(t *testing.T) {
	parent := newFixture(t)
	parent.run(once(func(p pass) error {
		if p.cm.Data["broken"] != "" {
			return reconcile.TerminalError(errors.New("broken"))
		}
		if p.n == 1 {
			return apierrors.NewConflict(corev1.Resource("configmaps"), "it", errors.New("modified"))
		}
		return nil
	}))
	f, other := fixtureOn(t, parent.env, parent.Client, t.Name()+"/own"), fixtureOn(t, parent.env, parent.Client, t.Name()+"/other")
	kcmtest.ReportOnFailure(f.user, f.env)
	f.Add(f.it())
	f.settle()
	other.Merge(other.Add(other.it()), `{"data":{"broken":"yes"}}`)
	other.settle()
	wantNone(t, f.report(), "in the operator", "modified", "broken")
	kit.WantText(t, other.report(), "broken")
}

func TestTheWaitsSayWhatTheOperatorDid(t *testing.T) {
	f := newFixture(t)
	f.run(once(func(p pass) error {
		if p.cm.DeletionTimestamp == nil {
			return nil
		}
		return p.Create(p.ctx, kit.Job(p.cm.Namespace, "backup"))
	}))
	held := f.Add(kit.Held(f.it()))
	gadget := f.Add(widget(f.ns, "gadget"))
	f.settle()
	kit.WantError(t, f.env.WaitForReady(kit.Within(t, 0), gadget), "is its controller running?")
	kcmtest.Manager(f.user, f.env, nil, ctrl.Options{}, func(mgr ctrl.Manager) error {
		idle := func(context.Context, ctrl.Request) (ctrl.Result, error) { return ctrl.Result{}, nil }
		return ctrl.NewControllerManagedBy(mgr).For(widget("", "")).Complete(reconcile.Func(idle))
	})
	f.settle()
	err := f.env.WaitForReady(kit.Within(t, 0), gadget)
	kit.WantError(t, err, `controller "widget" last reconciled it`, "ago, and returned no error")
	wantNone(t, err.Error(), "running?")

	// The finalizer cannot create its Job in a namespace that is terminating.
	f.Remove(kit.Namespace(f.ns))
	kit.Eventually(t, func() error {
		kit.Must(t, client.IgnoreNotFound(f.Delete(t.Context(), held)))
		return kit.Lacks(f.env.WaitForDeletion(kit.Within(t, 0), held).Error(), "being terminated")
	})
	wantLine(t, f.env.WaitForReady(kit.Within(t, 0), kit.Job(f.ns, "backup")).Error(), 1, `controller "c0" has failed`, "being terminated")
	f.user.deadline = time.Now()
	f.user.end()
	told := f.wantFailure("delete the test's namespace", `finalizer "example.com/cleanup" remains; controller "c0" last reconciled it`)
	wantLine(t, told, 1, `controller "c0" has failed`, "being terminated")
	wantNone(t, told, "running?")
	f.Release(held)
}

func TestAMissingWatchIsNamed(t *testing.T) {
	t.Parallel()
	for name, missing := range map[string]bool{"if it is missing": true, "and only then": false} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			if !missing {
				f.build = func(b *builder.Builder) {
					b.Owns(&corev1.Secret{}, builder.WithPredicates(predicate.GenerationChangedPredicate{}))
				}
			}
			f.start(once(pass.addChild))
			f.settle()
			wantNone(t, f.env.WaitForDeletion(kit.Within(t, 0), f.it()).Error(), "Owns")
			f.Merge(f.child(), `{"stringData":{"edited":"yes"}}`)
			f.settle()
			named := kit.Lacks(f.report(), "Secret "+f.ns+`/it changed after controller "c0" last reconciled ConfigMap`, "add Owns or Watches") == nil
			if named != missing {
				t.Errorf("the report names a missing watch: %t", named)
			}
		})
	}
}
