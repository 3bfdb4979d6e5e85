package kcmtest

import (
	"cmp"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/managers"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// Manager runs a controller-runtime manager until the test's cleanup. If cfg is nil, it
// uses env.Config. setup adds the controllers and webhooks, and may be nil.
//
// Manager returns once the manager's cache and controllers have been started and its webhooks are
// being served. The manager is stopped only after the namespaces that [Namespace] created in env
// for this test are gone, so that its controllers can still remove their finalizers. If the manager
// stops with an error, the test fails with that error.
//
// The manager does not reconcile the namespaces that [Namespace] created for other tests, but it serves
// this test's subtests, and under Ginkgo every spec. [Settle] knows what it is doing.
//
// Unless options say otherwise, the manager uses env.Scheme, opens no metrics port, serves
// webhooks at the address in env.WebhookInstallOptions, and accepts controller names that
// an earlier test has already used.
func Manager(t T, env *kcmenv.Environment, cfg *rest.Config, options manager.Options, setup func(manager.Manager) error) manager.Manager {
	t.Helper()
	c := running(t, env, "Manager")
	if c == nil {
		return nil
	}
	test := testOf(t)
	c.Namespaces().StopWaiting()
	runner := &managers.Runner{
		Operator: c.Operator(), Test: test, Config: cmp.Or(cfg, env.Config), Options: withDefaults(options, env), Setup: setup,
		Patience: cmp.Or(options.Controller.CacheSyncTimeout, max(kube.DefaultTimeout, env.ControlPlaneStartTimeout)),
		// The cleanup may not run until many specs later. Log the error at once, so that it
		// appears in the output of the spec that it affects.
		Failed: func(err error) {
			c.Reports().Logger.Info("the manager from kcmtest.Manager has stopped", "reason", err.Error())
		},
	}
	mgr, err := runner.Start()
	if err != nil {
		t.Fatalf("%v", err)
		return nil
	}
	t.Cleanup(func() {
		c.Namespaces().AfterTheLast(test, func() {
			t.Helper()
			if err := runner.Stop(); err != nil && t.Failed() && test.Alone {
				// Ginkgo shows only the first failure of a spec.
				t.Logf("the manager stopped with an error: %v", err)
			} else if err != nil {
				t.Errorf("the manager stopped with an error: %v", err)
			}
		})
	})
	return mgr
}

func withDefaults(options manager.Options, env *kcmenv.Environment) manager.Options {
	options.Scheme = cmp.Or(options.Scheme, env.Scheme)
	options.Metrics.BindAddress = cmp.Or(options.Metrics.BindAddress, "0")
	options.Controller.SkipNameValidation = cmp.Or(options.Controller.SkipNameValidation, ptr.To(true))
	if hooks := env.WebhookInstallOptions; options.WebhookServer == nil {
		options.WebhookServer = webhook.NewServer(webhook.Options{Host: hooks.LocalServingHost, Port: hooks.LocalServingPort, CertDir: hooks.LocalServingCertDir})
	}
	return options
}
