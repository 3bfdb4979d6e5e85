package kcmtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// stopPatience is longer than a manager's default time for a graceful shutdown.
const stopPatience = time.Minute

// A managerRun is a manager that has been started.
type managerRun struct {
	elected <-chan struct{}
	// serving returns an error until the webhooks are served, if there are any.
	serving  func() error
	patience time.Duration

	cancel context.CancelFunc
	// ended is closed once Start has returned, and err is then its result.
	ended chan struct{}
	err   error
}

func (r *managerRun) start(ctx context.Context, mgr manager.Manager, webhooks webhook.Server, failed func(error)) {
	r.elected, r.serving, r.ended = mgr.Elected(), func() error { return nil }, make(chan struct{})
	// GetWebhookServer makes the manager open the webhook port, so call it only if a
	// webhook is registered.
	if webhooks.WebhookMux() != nil {
		check := mgr.GetWebhookServer().StartedChecker()
		r.serving = func() error { return check(nil) }
	}
	go func() {
		defer close(r.ended)
		if r.err = mgr.Start(ctx); r.err != nil && ctx.Err() == nil {
			failed(r.err)
		}
	}()
}

func (r *managerRun) awaitReady() error {
	ctx, cancel := context.WithTimeout(context.Background(), r.patience)
	defer cancel()
	select {
	case <-r.elected:
	case <-r.ended:
	case <-ctx.Done():
		return fmt.Errorf("after %s its cache has not filled, or it has not been elected; may its user list and watch what it reads?", r.patience)
	}
	var waitingFor error
	err := kube.Poll(ctx, func() (bool, error) {
		select {
		case <-r.ended:
			return false, errors.New("it stopped at once")
		default:
			waitingFor = r.serving()
			return waitingFor == nil, nil
		}
	})
	if err != nil {
		return cmp.Or(waitingFor, err)
	}
	return nil
}

func (r *managerRun) stop() error {
	r.cancel()
	select {
	case <-r.ended:
		return r.err
	case <-time.After(stopPatience):
		return fmt.Errorf("it still runs %s after its context ended; does a reconciler or a runnable ignore that?", stopPatience)
	}
}

// A stoppableCache claims to be synced once its manager has been told to stop. Without this, a
// manager whose cache cannot sync never returns from Start, and keeps a CPU core busy.
type stoppableCache struct {
	cache.Cache
	lifetime context.Context //nolint:containedctx // The manager waits under a context of its own, which it does not cancel.
}

func (c stoppableCache) WaitForCacheSync(ctx context.Context) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.lifetime, cancel)()
	return c.Cache.WaitForCacheSync(ctx) || c.lifetime.Err() != nil
}
