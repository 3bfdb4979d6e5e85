package interrupted_test

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func addConfigMap(p *pass) error { return p.ensure(p.configMap("db")) }

func forgetSecondSecret(p *pass) error { return twoSecrets(p, false) }

// counting returns a subject whose reconciles know the number of their run.
func counting(reconcile func(p *pass, run int) error) subject {
	var run atomic.Int32
	return subject{
		reconcile: func(p *pass) error { return reconcile(p, int(run.Load())) },
		scenario: func(p *play) {
			run.Store(int32(p.n))
			p.create("")
		},
	}
}

func TestWhatDiffersBetweenUndisturbedRunsIsIgnored(t *testing.T) {
	newFixture(t, counting(func(p *pass, run int) error {
		var found corev1.SecretList
		if err := p.live.List(p.ctx, &found, client.InNamespace(p.ns)); err != nil || len(found.Items) > 0 {
			return err
		}
		secret := p.secret(fmt.Sprint("key-", strings.ToLower(rand.Text()), "-", time.Now().Unix()))
		secret.StringData = map[string]string{
			"password": rand.Text(), "id": string(uuid.NewUUID()), "host": "db." + p.ns + ".svc", "at": time.Now().Format(time.RFC3339),
			// The first two runs agree on this by chance.
			"shard": fmt.Sprint(run / 3 % 2),
		}
		return p.add(secret)
	})).wantPass()
}

func TestARaceInAnUndisturbedRunIsAFinding(t *testing.T) {
	newFixture(t, counting(func(p *pass, run int) error {
		if run == 1 {
			return p.ensure(p.configMap("db"), p.configMap("extra"))
		}
		return addConfigMap(p)
	})).wantFailure("4 of 4 cases end as", "In a run with no fault at all:\n  ConfigMap extra should not exist", "a race")
}

// An operator can hear that a child has gone before it hears that its owner has. The scenario plays that part here.
func TestAChildOfAnOwnerThatHasJustGoneDoesNotCount(t *testing.T) {
	var again func() error
	newFixture(t, subject{
		reconcile: func(p *pass) error {
			again = func() error { return p.add(p.configMap("db")) }
			return addConfigMap(p)
		},
		scenario: func(p *play) {
			deleting(p)
			if p.n == 1 || p.n == 4 {
				kit.Must(p.t, again())
			}
		},
	}).wantPass()
}

func TestAFindingThatDoesNotRepeatIsCalledThat(t *testing.T) {
	newFixture(t, counting(func(p *pass, run int) error {
		if run == 3 {
			return p.ensure(p.configMap("db"), p.configMap("extra"))
		}
		return addConfigMap(p)
	})).wantFailure("ConfigMap extra should not exist", "This does not repeat")
}

func TestAFaultThatCannotBePlacedIsNoPass(t *testing.T) {
	// The end is the same with the draft and without.
	drafting := func(inRun func(int) bool) subject {
		return counting(func(p *pass, run int) error {
			config := p.configMap("db")
			config.Data = map[string]string{"draft": fmt.Sprint(inRun(run))}
			if err := p.ensure(config); err != nil || config.Data["draft"] == "false" {
				return err
			}
			config.Data["draft"] = "false"
			return p.Update(p.ctx, config)
		})
	}
	t.Run("if the write is never made again", func(t *testing.T) {
		newFixture(t, drafting(func(run int) bool { return run <= 2 })).wantFailure(
			"4 of 9 cases end as", "could not be placed", "KCM_INTERRUPT=conflict:step1:update:configmaps:db")
	})
	t.Run("if the write comes and goes", func(t *testing.T) {
		told := newFixture(t, drafting(func(run int) bool { return run <= 9 })).wantPass()
		kit.WantText(t, told, "7 of 9 cases end as", "could not be placed, and so are untested")
	})
}

func TestAWriteThatChangesNothingGetsNoFault(t *testing.T) {
	told := newFixture(t, subject{reconcile: func(p *pass) error {
		// A fault at the first of these would let the second through.
		_ = p.Patch(p.ctx, p.widget, client.RawPatch(client.Merge.Type(), []byte(`{"spec":{"size":""}}`)))
		if !p.memory["tried"] {
			_ = p.Patch(p.ctx, p.widget, client.RawPatch(client.Merge.Type(), []byte(`{"spec":{"defaulted":true}}`)))
		}
		p.memory["tried"] = true
		return nil
	}}).wantFailure("1 of 4 cases", "spec.defaulted is not set")
	wantNone(t, told, "could not be placed")
}

func TestARepairThatWaitsForATimerGetsItsChance(t *testing.T) {
	later := func(p *pass) error {
		if inTurn(func() error { return addConfigMap(p) }, func() error { return p.setStatus("phase", "Running") }) != nil {
			p.after = time.Hour
		}
		return nil
	}
	for name, scenario := range map[string]func(*play){
		"at the end": func(p *play) { p.Add(widget(p.ns)) },
		"before an assertion": func(p *play) {
			p.create("")
			p.WantPresent(kit.ConfigMap(p.ns, "db"))
		},
		"during a poll": func(p *play) {
			p.Add(widget(p.ns))
			kit.Eventually(p.t, func() error { return kit.Unless(p.Exists(kit.ConfigMap(p.ns, "db")), "there is no ConfigMap") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			newFixture(t, subject{reconcile: later, scenario: scenario, deaf: true}).wantPass()
		})
	}
}

func TestTimersTakeEveryRunEquallyFar(t *testing.T) {
	newFixture(t, subject{deaf: true, reconcile: func(p *pass) error {
		if p.status("phase") != "" {
			return p.setStatus("phase", "Running")
		}
		p.after = time.Hour
		return p.setStatus("phase", "WarmingUp")
	}}).wantPass()
}

func TestAnOperatorMayWaitForItsCache(t *testing.T) {
	newFixture(t, subject{reconcile: func(p *pass) error {
		if err := oneJob(p, false); err != nil {
			// The Job may be there all the same.
			time.Sleep(200 * time.Millisecond)
			return err
		}
		for jobs, err := p.jobs(p.Client); len(jobs) == 0 && err == nil; jobs, err = p.jobs(p.Client) {
			time.Sleep(time.Millisecond)
		}
		return nil
	}}).wantPass()
}

func TestAScenarioThatFailsIsAFinding(t *testing.T) {
	for name, test := range map[string]struct {
		fail func(*play)
		want []string
	}{
		"with Errorf":  {func(p *play) { p.t.Errorf("no second Secret") }, []string{"no second Secret", "that was the run in namespace", "an assertion of"}},
		"with Fatalf":  {func(p *play) { p.t.Fatalf("no second Secret") }, []string{"3 of 8 cases", "an assertion of", "Secret db-ssl-internal is missing"}},
		"with a panic": {func(*play) { panic("no second Secret") }, []string{"3 of 8 cases", "the scenario panics: no second Secret", "verdicts_test.go"}},
	} {
		t.Run(name, func(t *testing.T) {
			newFixture(t, subject{reconcile: forgetSecondSecret, scenario: func(p *play) {
				p.create("")
				if !p.Exists(&corev1.Secret{ObjectMeta: kit.Meta(p.ns, "db-ssl-internal")}) {
					test.fail(p)
				}
			}}).wantFailure(append(test.want, "KCM_INTERRUPT=crash:step1:create:secrets:db-ssl\n")...)
		})
	}
}

func TestNoValueOfASecretIsPrinted(t *testing.T) {
	const read, first, second = "value-that-is-only-read", "the-first-value", "the-second-value"
	f := newFixture(t, subject{scenario: resizing("1", "2"), reconcile: func(p *pass) error {
		secret, copied := p.secret("db"), p.configMap("db")
		secret.Data, copied.Data = map[string][]byte{"key": []byte(first)}, map[string]string{"key": "is " + first, "other": read}
		if err := p.ensure(secret, copied); err != nil || p.size() == "1" || p.memory["tried"] {
			return err
		}
		p.memory["tried"] = true
		secret.Data["key"], copied.Data = []byte(second), map[string]string{"key": base64.StdEncoding.EncodeToString([]byte(second))}
		return inTurn(func() error { return p.Update(p.ctx, secret) }, func() error { return p.Update(p.ctx, copied) })
	}})
	f.c.Add(&corev1.Secret{ObjectMeta: kit.Meta(kcmtest.Namespace(t, f.env), "input"), StringData: map[string]string{"key": read}})
	told := f.wantFailure("Secret db: data.key has another value", `ConfigMap db: data.key is "is (a Secret's value)"`, "data.other")
	for _, value := range []string{read, first, second} {
		wantNone(t, told, value, base64.StdEncoding.EncodeToString([]byte(value)))
	}
}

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
	f.user.deadline = time.Now().Add(14 * time.Second)
	f.scenario = func(p *play) {
		p.create("")
		if p.n == 4 {
			time.Sleep(time.Until(f.user.deadline.Add(-6500 * time.Millisecond)))
		}
	}
	f.wantFailure("deadline is near", "Secret db-ssl-internal is missing", "not run a second time", "were not tried", "KCM_INTERRUPT=stale-cache:", "2 of 8 cases tried")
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
