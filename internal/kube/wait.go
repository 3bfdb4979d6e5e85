package kube

import (
	"cmp"
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	// DefaultTimeout bounds a call whose context has no deadline. It is long enough for the real
	// namespace controller's second and third attempts to empty a namespace.
	DefaultTimeout = 30 * time.Second

	failurePatience = 5 * time.Second
	// healthPause does not grow as Poll's pauses do, because a launcher's tests begin as soon as the server is healthy.
	healthPause = 20 * time.Millisecond

	firstPause   = 2 * time.Millisecond
	longestPause = 250 * time.Millisecond
	// Each pause is about the time waited so far, divided by pauseShare.
	pauseShare = 10
)

// Poll calls done until it returns true or an error. The pauses between calls grow with the time
// waited, so a quick outcome is seen only about a tenth late, and a slow one costs few calls.
func Poll(ctx context.Context, done func() (bool, error)) error {
	for began := time.Now(); ; {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if !Sleep(ctx, PauseAfter(time.Since(began))) {
			return ctx.Err()
		}
	}
}

// PauseAfter returns how long Poll pauses once it has waited for a time.
func PauseAfter(waited time.Duration) time.Duration {
	return min(firstPause+waited/pauseShare, longestPause)
}

// WithDefaultTimeout gives ctx a deadline if it has none.
func WithDefaultTimeout(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}

// Ended is like ctx.Err, but does not wait for the timer of a deadline that has passed. A process
// that has just been woken may run before its timers do.
func Ended(ctx context.Context) error {
	if deadline, has := ctx.Deadline(); has && !time.Now().Before(deadline) {
		<-ctx.Done()
	}
	return ctx.Err()
}

// Sleep waits for pause, and reports whether all of it passed before ctx ended.
func Sleep(ctx context.Context, pause time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(pause):
		return true
	}
}

// AwaitHealth waits until the API server is healthy, or ctx ends. A starting
// kube-controller-manager would itself wait only ten seconds for that.
func (c *Client) AwaitHealth(ctx context.Context) {
	for !c.Healthy(ctx) {
		if !Sleep(ctx, healthPause) {
			return
		}
	}
}

// AwaitPaths waits until a starting API server knows all its paths. Before that, it answers one that
// it does not know with "retry in five seconds", and client-go obeys.
func (c *Client) AwaitPaths(ctx context.Context) error {
	return Poll(ctx, func() (bool, error) {
		err := c.Discovery().RESTClient().Get().AbsPath("/apis/kcmenv.invalid/v1").MaxRetries(0).Do(ctx).Error()
		return apierrors.IsNotFound(err), nil
	})
}

// AwaitDefaultNamespace waits until a new API server can be used. Like envtest, it
// puts up with failed requests for five seconds, but it also says why they fail.
func (c *Client) AwaitDefaultNamespace(ctx context.Context) error {
	var failure error
	began := time.Now()
	err := Poll(ctx, func() (bool, error) {
		_, exists, err := c.Get(ctx, NamespaceKind(), "", metav1.NamespaceDefault, "")
		if time.Since(began) > failurePatience {
			return exists, err
		} else if ctx.Err() == nil {
			failure = err
		}
		return exists, nil
	})
	if err != nil {
		return fmt.Errorf("wait for the default namespace: %w", cmp.Or(failure, err))
	}
	return nil
}
