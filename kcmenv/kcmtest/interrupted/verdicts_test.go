package interrupted_test

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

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
	told := newFixture(t, counting(func(p *pass, run int) error {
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
	kit.WantText(t, told, "but also between undisturbed runs", "data.shard")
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

func TestACrashedOperatorWritesNothingMore(t *testing.T) {
	told := newFixture(t, subject{reconcile: func(p *pass) error {
		if p.has(p.secret("first")) {
			return nil
		}
		p.ctx = context.WithoutCancel(p.ctx)
		return errors.Join(p.ensure(p.secret("first")), p.ensure(p.secret("second")))
	}}).wantFailure("KCM_INTERRUPT=crash:step1:create:secrets:first\n")
	wantNone(t, told, "lost-reply:step1:create:secrets:first")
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

func TestAWriteThatOnlyATimerLeadsToGetsItsFaults(t *testing.T) {
	newFixture(t, subject{deaf: true, reconcile: func(p *pass) error {
		if p.status("phase") != "" {
			return forgetSecondSecret(p)
		}
		p.after = time.Hour
		return p.setStatus("phase", "WarmingUp")
	}}).wantFailure("creates Secret db-ssl after a timer, and then crashes", "KCM_INTERRUPT=crash:timer:create:secrets:db-ssl\n")
}

func TestASlowControllerOfAnotherManagerMeetsTheStaleCacheToo(t *testing.T) {
	f := newFixture(t, subject{reconcile: func(p *pass) error { return p.ensure(p.secret("db"), p.configMap("db")) }})
	kcmtest.Manager(t, f.env, nil, ctrl.Options{}, func(mgr ctrl.Manager) error {
		c := mgr.GetClient()
		b := ctrl.NewControllerManagedBy(mgr).For(&corev1.ConfigMap{}).Watches(&corev1.Secret{}, handler.Funcs{})
		return b.Complete(reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			if err := c.Get(ctx, request.NamespacedName, &corev1.ConfigMap{}); err != nil || request.Name != "db" {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			time.Sleep(150 * time.Millisecond)
			if c.Get(ctx, request.NamespacedName, &corev1.Secret{}) == nil {
				return ctrl.Result{}, nil
			}
			return ctrl.Result{}, reconcile.TerminalError(c.Create(ctx, kit.ConfigMap(request.Namespace, "given-up")))
		}))
	})
	f.wantFailure("creates Secret db, and its next reconcile reads a stale cache", "ConfigMap given-up should not exist")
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

func TestAValueThatWasNeverStoredIsNotPrinted(t *testing.T) {
	wantNone(t, newFixture(t, subject{reconcile: func(p *pass) error {
		secret := p.secret("db")
		secret.StringData = map[string]string{"password": "hunter" + rand.Text()}
		if err := p.ensure(secret); err != nil {
			return p.setStatus("failed", secret.StringData["password"])
		}
		return nil
	}}).wantFailure("status.failed"), "hunter")
}
