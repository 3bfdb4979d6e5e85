package managers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/webhook"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
)

// stopPatience is longer than a manager's default time for a graceful shutdown.
const stopPatience = time.Minute

// A run is a manager that has been started.
type run struct {
	elected <-chan struct{}
	// serving returns an error until the webhooks are served, if there are any.
	serving  func() error
	patience time.Duration
	watched  *operator.Manager

	cancel context.CancelFunc
	// ended is closed once Start has returned, and err is then its result.
	ended chan struct{}
	err   error
}

func (r *run) start(ctx context.Context, mgr manager.Manager, webhooks webhook.Server, failed func(error)) {
	r.elected, r.serving, r.ended = mgr.Elected(), func() error { return nil }, make(chan struct{})
	// GetWebhookServer makes the manager open the webhook port, so call it only if a
	// webhook is registered.
	if webhooks.WebhookMux() != nil {
		check := mgr.GetWebhookServer().StartedChecker()
		r.serving = func() error { return check(nil) }
	}
	go func() {
		defer close(r.ended)
		r.err = mgr.Start(ctx)
		if r.err != nil && ctx.Err() == nil && !r.watched.Crashed() {
			r.watched.SetTrouble(fmt.Errorf("the manager has stopped: %w", r.err))
			failed(r.err)
		}
	}()
}

func (r *run) awaitReady() error {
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

func (r *run) stop() error {
	r.watched.Stop()
	r.cancel()
	select {
	case <-r.ended:
		if r.watched.Crashed() {
			return nil
		}
		return r.err
	case <-time.After(stopPatience):
		return fmt.Errorf("it still runs %s after its context ended; does a reconciler or a runnable ignore that?", stopPatience)
	}
}
