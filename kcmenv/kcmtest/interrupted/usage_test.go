package interrupted_test

import (
	"fmt"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestIgnore(t *testing.T) {
	f := newFixture(t, subject{reconcile: func(p *pass) error {
		if err := forgetSecondSecret(p); err != nil {
			return inTurn(func() error { return p.setStatus("lastError", "it failed") }, func() error { return err })
		}
		return nil
	}})
	if failed, told := f.interrupt("Secret"); !failed || !strings.Contains(told, "status.lastError") || strings.Contains(told, "is missing") {
		t.Error("ignoring the Secrets does not leave just the status")
	}
	f.wantPass("Secret", "Widget.status.lastError")
}

func TestOneCaseRunsByItself(t *testing.T) {
	f := newFixture(t, subject{reconcile: forgetSecondSecret})
	for _, match := range regexp.MustCompile(`KCM_INTERRUPT=(\S+)`).FindAllStringSubmatch(f.wantFailure("3 of 8"), -1) {
		t.Setenv("KCM_INTERRUPT", match[1])
		f.namespaces = nil
		f.wantFailure("1 of 1 cases", "Secret db-ssl-internal is missing", match[0])
		if len(f.namespaces) != 3 {
			t.Errorf("the scenario ran %d times, want twice undisturbed and once more", len(f.namespaces))
		}
	}
	t.Setenv("KCM_INTERRUPT", "crash:step1:create:secrets:other")
	f.wantFailure("no case of this scenario", "crash:step1:create:secrets:db-ssl\n")
	t.Setenv("KCM_INTERRUPT", "true")
	f.wantFailure(`KCM_INTERRUPT: "true" is not a case`)
}

func TestItStopsBeforeTheDeadline(t *testing.T) {
	f := newFixture(t, subject{reconcile: forgetSecondSecret})
	// The helpers stop six seconds early.
	f.user.deadline = time.Now().Add(20 * time.Second)
	f.scenario = func(p *play) {
		p.create("")
		if p.n == 4 {
			time.Sleep(time.Until(f.user.deadline.Add(-9 * time.Second)))
		}
	}
	f.wantFailure("deadline is near", "Secret db-ssl-internal is missing", "not run a second time", "were not tried", "KCM_INTERRUPT=stale-cache:", "2 of 8 cases tried")
}

func TestAScenarioThatHangsIsNamed(t *testing.T) {
	f := newFixture(t, subject{reconcile: forgetSecondSecret, scenario: func(p *play) {
		p.create("")
		if !p.Exists(&corev1.Secret{ObjectMeta: kit.Meta(p.ns, "db-ssl-internal")}) {
			<-t.Context().Done()
		}
	}})
	f.user.deadline = time.Now().Add(14 * time.Second)
	f.wantFailure("does the scenario hang if the operator creates Secret db-ssl, and then crashes?")
}

// A skipper's Skip only ends the goroutine, so that the real test is not skipped.
type skipper struct {
	*usersTest
	skipped atomic.Bool
}

func (s *skipper) Skipped() bool { return s.skipped.Load() }

func (s *skipper) SkipNow() {
	s.skipped.Store(true)
	runtime.Goexit()
}

func TestAScenarioMaySkip(t *testing.T) {
	f := newFixture(t, subject{reconcile: addConfigMap})
	user, ended := &skipper{usersTest: f.user}, make(chan struct{})
	go func() {
		defer close(ended)
		kcmtest.Interrupt(user, f.env, func(string) { user.SkipNow() })
		t.Error("the test goes on")
	}()
	<-ended
	if failed, told := user.take(); failed {
		t.Error(told)
	}
}

func TestALaterSkipHidesNoFinding(t *testing.T) {
	f := newFixture(t, subject{reconcile: forgetSecondSecret})
	user, ended := &skipper{usersTest: f.user}, make(chan struct{})
	go func() {
		defer close(ended)
		kcmtest.Interrupt(user, f.env, func(namespace string) {
			f.c.Add(widget(namespace))
			kcmtest.Settle(user, f.env)
			if !f.c.Exists(&corev1.Secret{ObjectMeta: kit.Meta(namespace, "db-ssl-internal")}) {
				user.SkipNow()
			}
		})
	}()
	<-ended
	failed, told := user.take()
	kit.WantText(t, fmt.Sprint(failed, told), "true", "Secret db-ssl-internal is missing")
}

func TestMistakesAreNamed(t *testing.T) {
	t.Run("no manager", func(t *testing.T) {
		f := &fixture{t: t, user: &usersTest{T: t}, env: use(t, false)}
		f.wantFailure("no manager serves this test")
		kcmtest.Interrupt(f.user, f.env, nil)
		_, told := f.user.take()
		kit.WantText(t, told, "the scenario is nil")
	})
	t.Run("no writes", func(t *testing.T) {
		newFixture(t, subject{reconcile: func(*pass) error { return nil }}).wantFailure("makes no writes")
	})
	t.Run("a scenario that always fails", func(t *testing.T) {
		f := newFixture(t, subject{reconcile: addConfigMap, scenario: func(p *play) { p.t.Fatalf("never") }})
		f.wantFailure("must pass undisturbed")
	})
	t.Run("a scenario that interrupts", func(t *testing.T) {
		newFixture(t, subject{reconcile: addConfigMap, scenario: func(p *play) { kcmtest.Interrupt(p.t, p.env, func(string) {}) }}).wantFailure("within a scenario")
	})
	t.Run("a client of the first manager", func(t *testing.T) {
		f := newFixture(t, subject{reconcile: addConfigMap})
		old := f.manager.GetClient()
		f.scenario = func(p *play) {
			kit.WantError(t, old.Create(t.Context(), widget(p.ns)), "use kcmtest.Client")
			kit.WantError(t, old.Get(t.Context(), client.ObjectKeyFromObject(widget(p.ns)), widget("")), "use kcmtest.Client")
			kit.WantError(t, old.List(t.Context(), &corev1.SecretList{}), "use kcmtest.Client")
		}
		f.wantFailure("makes no writes")
	})
	for ignore, want := range map[string]string{"secrets": `did you mean "Secret"?`, "status.phase": "begin with a kind", "Widget status": "give a kind"} {
		t.Run(ignore, func(t *testing.T) {
			failed, told := newFixture(t, subject{reconcile: addConfigMap}).interrupt(ignore)
			kit.WantText(t, fmt.Sprint(failed, told), "true", want)
		})
	}
}
