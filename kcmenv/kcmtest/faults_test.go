package kcmtest_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestAnExpectedErrorIsSettled(t *testing.T) {
	f := newFixture(t)
	var mended atomic.Bool
	kcmtest.ExpectError(f.user, f.env, "no licence")
	f.start(once(func(p pass) error {
		if !mended.Load() {
			return errors.New("there is no licence")
		}
		return p.addChild()
	}))
	f.settle()
	f.settle()
	f.WantGone(f.child())

	// The reconcile is in a back-off of seconds by now, and nothing tells it.
	mended.Store(true)
	f.settle()
	f.WantPresent(f.child())
	f.user.end()
	f.wantPassing()
}

func TestAnExpectedErrorMustHappenInItsOwnTest(t *testing.T) {
	f := newFixture(t)
	kcmtest.ExpectError(f.user, f.env, "elsewhere")
	other := fixtureOn(t, f.env, f.Client, "TestAnother")
	other.start(once(func(pass) error { panic("elsewhere") }))
	other.wantUnsettled("panic: elsewhere")
	// An error counts even if it came a moment before the call.
	kcmtest.ExpectError(other.user, f.env, "panic: elsewhere")
	other.settle()
	other.user.end()
	other.wantPassing()

	f.user.end()
	f.wantFailure(`no reconcile failed with an error that contains "elsewhere"`)
}

func TestADenialIsExpectedAlongWithTheErrorThatWrapsIt(t *testing.T) {
	f := newFixture(t)
	f.config = f.account("list, watch")
	kcmtest.ExpectError(f.user, f.env, "make the child")
	f.start(once(func(p pass) error { return fmt.Errorf("make the child: %w", p.addChild()) }))
	f.settle()
}

func TestRefuse(t *testing.T) {
	t.Parallel()
	errDown := errors.New("the network is down")
	for name, test := range map[string]struct {
		err error
		is  func(error) bool
	}{
		"as the API server": {apierrors.NewTooManyRequests("slow down", 1), apierrors.IsTooManyRequests},
		"as the network":    {errDown, func(err error) bool { return errors.Is(err, errDown) }},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			lift := kcmtest.Refuse(f.user, f.env, "create", &corev1.Secret{}, test.err)
			// The reconciler swallows the error, so only lift can make it try again.
			f.start(func(p pass) (ctrl.Result, error) {
				if test.is(p.addChild()) {
					return ctrl.Result{RequeueAfter: time.Hour}, p.set("refused", 1)
				}
				return ctrl.Result{}, p.set("refused", 0)
			})
			f.settle()
			f.wantData("refused", "1")
			f.WantGone(f.child())
			f.Add(&corev1.Secret{ObjectMeta: kit.Meta(f.ns, "the-tests-own")})

			lift()
			f.wantPassing()
			f.wantData("refused", "0")
			f.WantPresent(f.child())
		})
	}
}

func TestARefusalIsItsOwnTestsAndEndsWithIt(t *testing.T) {
	parent := newFixture(t)
	parent.run(once(func(p pass) error {
		if p.cm.DeletionTimestamp == nil {
			return p.addChild()
		}
		p.cm.Finalizers = nil
		return client.IgnoreNotFound(p.Update(p.ctx, p.cm))
	}))
	refusing := &usersTest{name: t.Name() + "/refusing"}
	for _, object := range []client.Object{&corev1.Secret{ObjectMeta: kit.Meta("", "it")}, &corev1.ConfigMap{}} {
		kcmtest.Refuse(refusing, parent.env, "*", object, apierrors.NewServiceUnavailable("later"))
	}
	refused := &fixture{Client: parent.Client, t: t, user: refusing, env: parent.env, ns: kcmtest.Namespace(refusing, parent.env)}
	sibling := fixtureOn(t, parent.env, parent.Client, t.Name()+"/sibling")
	refused.Add(kit.Held(refused.it()))
	sibling.Add(sibling.it())
	refused.settle()
	sibling.settle()
	refused.WantGone(refused.child())
	sibling.WantPresent(sibling.child())

	refusing.end()
	refused.wantPassing()
	refused.WantGone(kit.Namespace(refused.ns))
}

func TestMisuseOfTheOperatorsHelpersFailsTheTest(t *testing.T) {
	f := newFixture(t)
	kcmtest.Refuse(f.user, f.env, "post", &corev1.Secret{}, context.Canceled)()
	kcmtest.Refuse(f.user, f.env, "create", &corev1.Secret{}, nil)
	kcmtest.Refuse(f.user, f.env, "create", (*corev1.Secret)(nil), context.Canceled)
	kcmtest.Refuse(f.user, f.env, "create", kit.Custom("Missing", "", ""), context.Canceled)
	kcmtest.ExpectError(f.user, f.env, "")
	kcmtest.Restart(f.user, f.env)
	kcmtest.Requeue(f.user, nil)
	f.wantFailure(`the verb "post" is unknown`, "the error is nil", "the object is nil", "serves no kind Missing", "the text is empty",
		"no manager serves this test", "Requeue: the environment is not running")

	kcmtest.Refuse(f.user, f.env, "get", f.child(), context.Canceled)
	f.user.end()
	f.wantPassing()
	kit.WantText(t, f.user.output.String(), `no request that matched "get" on secrets `+f.ns+"/it")
}

func TestRestartWithLeaderElection(t *testing.T) {
	f := newFixture(t)
	// A successor that had to wait for the lease would time out.
	f.options = ctrl.Options{LeaderElection: true, LeaderElectionID: f.ns, LeaderElectionNamespace: "default", LeaseDuration: ptr.To(time.Hour)}
	f.options.Client.Cache = &client.CacheOptions{}
	f.start(once(pass.addChild))
	f.settle()
	f.Remove(f.child())
	f.settle()
	f.WantGone(f.child())

	kcmtest.Restart(f.user, f.env)
	f.wantPassing()
	f.WantPresent(f.child())
	if f.setUps.Load() != 2 {
		t.Errorf("setup has run %d times, want 2", f.setUps.Load())
	}
	// The new manager's client reads from the new cache.
	f.Remove(f.child())
	f.Merge(f.it(), `{"metadata":{"labels":{"operated":null}}}`)
	f.settle()
	f.WantGone(f.child())
}

func TestRestartWithWebhooks(t *testing.T) {
	c := useShared(t)
	hooks := shared.WebhookInstallOptions
	for name, options := range map[string]ctrl.Options{
		"the default server":  {},
		"the caller's server": {WebhookServer: webhook.NewServer(webhook.Options{Host: hooks.LocalServingHost, Port: hooks.LocalServingPort, CertDir: hooks.LocalServingCertDir})},
	} {
		t.Run(name, func(t *testing.T) {
			kcmtest.Manager(t, shared, nil, options, setUpOperator)
			checked := kit.ConfigMap("default", "checked")
			checked.Labels = map[string]string{"checked": "true"}
			for range 2 {
				kcmtest.Restart(t, shared)
				kit.WantError(t, c.Create(t.Context(), checked), "the operator says no")
			}
		})
	}
}
