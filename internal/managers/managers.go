// Package managers runs controller-runtime managers for tests, in such a way that package operator
// sees what they do. It is the only package that knows controller-runtime's internals.
package managers

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A Runner runs one test's manager, across restarts. Set the exported fields first.
type Runner struct {
	Operator *operator.Operator
	Test     scope.Test
	Config   *rest.Config
	// Options must have a WebhookServer. Setup may be nil.
	Options manager.Options
	Setup   func(manager.Manager) error
	// Patience limits each start.
	Patience time.Duration
	// Failed is called if a manager stops by itself.
	Failed func(error)

	// mu is held throughout a start or a stop.
	mu sync.Mutex
	// current is nil unless a manager has been started, and not stopped.
	current *run
	// webhooks holds the options of the webhook server, before it has added its defaults.
	webhooks *webhook.Options
}

// Start starts a manager, and returns once it is ready.
func (r *Runner) Start() (manager.Manager, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if server, isDefault := r.Options.WebhookServer.(*webhook.DefaultServer); isDefault {
		r.webhooks = ptr.To(server.Options)
		r.webhooks.WebhookMux = nil
	}
	return r.start(r.Operator.NewManager(r.Test, r.restart), r.Options)
}

func (r *Runner) restart() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == nil {
		return nil // Its test has just ended.
	}
	options := r.Options
	// Controllers' names must be unique within the process, not only within a manager.
	options.Controller.SkipNameValidation = ptr.To(true)
	// A webhook server can be started only once.
	if r.webhooks != nil {
		options.WebhookServer = webhook.NewServer(*r.webhooks)
	} else if options.WebhookServer.WebhookMux() != nil {
		return fmt.Errorf("a webhook server of type %T cannot be started again; use webhook.NewServer, or leave WebhookServer unset", options.WebhookServer)
	}
	// The successor comes first, so that a parallel test never finds the operator missing, and so idle.
	watched := r.Operator.NewManager(r.Test, r.restart)
	if err := r.stop(); err != nil {
		watched.Stop()
		return fmt.Errorf("the manager stopped with an error: %w", err)
	}
	_, err := r.start(watched, options)
	return err
}

func (r *Runner) start(watched *operator.Manager, options manager.Options) (manager.Manager, error) {
	// The test's context will not do, because it ends before the cleanups that need the manager.
	ctx, cancel := context.WithCancel(context.Background())
	mgr, err := newWatchedManager(ctx, watched, r.Config, options)
	if err == nil && r.Setup != nil {
		err = r.Setup(mgr)
	}
	if err != nil {
		watched.Stop()
		cancel()
		return nil, fmt.Errorf("set up the manager: %w", err)
	}
	started := &run{cancel: cancel, patience: r.Patience, watched: watched}
	started.start(ctx, mgr, options.WebhookServer, r.Failed)
	if err := started.awaitReady(); err != nil {
		return nil, fmt.Errorf("start the manager: %w", cmp.Or(started.stop(), err))
	}
	watched.SetReady()
	r.current = started
	return mgr, nil
}

// Stop stops the manager, and returns the error that it ended with.
func (r *Runner) Stop() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stop()
}

func (r *Runner) stop() error {
	stopping := r.current
	if stopping == nil {
		return nil
	}
	r.current = nil
	return stopping.stop()
}
