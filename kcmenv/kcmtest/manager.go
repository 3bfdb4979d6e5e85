package kcmtest

import (
	"cmp"
	"context"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kcmenv/envtest-kcm/internal/kube"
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
// Unless options say otherwise, the manager uses env.Scheme, opens no metrics port, serves
// webhooks at the address in env.WebhookInstallOptions, and accepts controller names that
// an earlier test has already used.
func Manager(t T, env *kcmenv.Environment, cfg *rest.Config, options manager.Options, setup func(manager.Manager) error) manager.Manager {
	t.Helper()
	c := running(t, env, "Manager")
	if c == nil {
		return nil
	}
	test, namespaces := testOf(t), &c.Reports().Namespaces
	namespaces.StopWaiting()
	// The test's context will not do, because it ends before the cleanups that need the manager.
	ctx, cancel := context.WithCancel(context.Background())
	options = withDefaults(ctx, options, env)
	mgr, err := manager.New(cmp.Or(cfg, env.Config), options)
	if err == nil && setup != nil {
		err = setup(mgr)
	}
	if err != nil {
		cancel()
		t.Fatalf("set up the manager: %v", err)
		return nil
	}

	run := &managerRun{cancel: cancel, patience: cmp.Or(options.Controller.CacheSyncTimeout, max(kube.DefaultTimeout, env.ControlPlaneStartTimeout))}
	run.start(ctx, mgr, options.WebhookServer, func(err error) {
		// The cleanup may not run until many specs later. Log the error now, so that it
		// appears in the output of the spec that it affects.
		c.Reports().Logger.Info("the manager from kcmtest.Manager has stopped", "reason", err.Error())
	})
	if err := run.awaitReady(); err != nil {
		t.Fatalf("start the manager: %v", cmp.Or(run.stop(), err))
		return nil
	}
	t.Cleanup(func() {
		namespaces.AfterTheLast(test, func() {
			t.Helper()
			if err := run.stop(); err != nil && t.Failed() && test.Alone {
				// Ginkgo shows only the first failure of a spec.
				t.Logf("the manager stopped with an error: %v", err)
			} else if err != nil {
				t.Errorf("the manager stopped with an error: %v", err)
			}
		})
	})
	return mgr
}

func withDefaults(lifetime context.Context, options manager.Options, env *kcmenv.Environment) manager.Options {
	options.Scheme = cmp.Or(options.Scheme, env.Scheme)
	options.Metrics.BindAddress = cmp.Or(options.Metrics.BindAddress, "0")
	options.Controller.SkipNameValidation = cmp.Or(options.Controller.SkipNameValidation, ptr.To(true))
	if hooks := env.WebhookInstallOptions; options.WebhookServer == nil {
		options.WebhookServer = webhook.NewServer(webhook.Options{Host: hooks.LocalServingHost, Port: hooks.LocalServingPort, CertDir: hooks.LocalServingCertDir})
	}
	if options.NewCache == nil {
		options.NewCache = func(cfg *rest.Config, cacheOptions cache.Options) (cache.Cache, error) {
			inner, err := cache.New(cfg, cacheOptions)
			return stoppableCache{Cache: inner, lifetime: lifetime}, err
		}
	}
	return options
}
