package explain

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// explainTimeout is how long finding the causes may take after the deadline has passed.
	explainTimeout = 5 * time.Second
	// maxExplained is how many of the objects waited for get an explanation.
	maxExplained = 10
)

// WaitForDeletion waits until the objects are gone, and otherwise says why they are not.
func (c Cluster) WaitForDeletion(ctx context.Context, scheme *runtime.Scheme, objects ...client.Object) error {
	began := time.Now()
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	var targets []kube.Object
	// Allow time for one attempt, even if the deadline is near or past.
	look, stop := atLeast(ctx, explainTimeout)
	defer stop()
	err := persist(ctx, func() (err error) {
		targets, err = c.identify(look, scheme, objects)
		return err
	})
	if err != nil {
		return err
	}
	return c.awaitGone(ctx, targets, began)
}

// atLeast returns a context that ends when ctx does, but not before minimum has passed.
func atLeast(ctx context.Context, minimum time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	timer := time.AfterFunc(minimum, func() { context.AfterFunc(ctx, cancel) })
	return longer, func() {
		timer.Stop()
		cancel()
	}
}

func (c Cluster) awaitGone(ctx context.Context, targets []kube.Object, began time.Time) error {
	err := kube.Poll(ctx, func() (bool, error) {
		for ; len(targets) > 0; targets = targets[1:] {
			t := targets[0]
			if _, exists, err := c.Client.Get(ctx, t.Kind, t.Namespace, t.Name, t.UID); kube.Refused(err) {
				return false, fmt.Errorf("wait for %s: %w", t, err)
			} else if exists || err != nil {
				return false, nil //nolint:nilerr // If the error lasts, the explanation gives it.
			}
		}
		return true, nil
	})
	// Explain a cancellation as well as a deadline, because Ginkgo's time-outs cancel the context.
	if err == nil || ctx.Err() == nil {
		return err
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), explainTimeout)
	defer cancel()
	return c.stuck(grace, targets, ctx.Err(), since(began))
}

func since(began time.Time) string { return time.Since(began).Round(100 * time.Millisecond).String() }

// headline returns a name such as `pod "shop/db-0"`, to begin an error with.
func headline(o kube.Object) string {
	return fmt.Sprintf("%s %q", strings.ToLower(o.Kind.Name), strings.TrimPrefix(o.Namespace+"/"+o.Name, "/"))
}

// persist repeats try for as long as it fails with a passingError.
func persist(ctx context.Context, try func() error) error {
	var last error
	err := kube.Poll(ctx, func() (bool, error) {
		if last = try(); errors.As(last, &passingError{}) {
			return false, nil
		}
		return true, last
	})
	if errors.As(last, &passingError{}) {
		return fmt.Errorf("the API server has not answered in time (%w): %w", err, last)
	}
	return err
}

// A passingError is a temporary failure of a request. The request is worth repeating, since the API
// server may be paused or restarting.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

func requestFailed(subject string, err error) error {
	if err == nil {
		return nil
	}
	if err = fmt.Errorf("look for %s: %w", subject, printable.Error(err)); kube.Refused(err) {
		return err
	}
	return passingError{err}
}

// Explained is an object that is still there, and why.
type Explained struct {
	kube.Object
	Why string
}

// A StuckError is a time-out with its causes.
type StuckError struct {
	// Explained holds the objects waited for that are terminating, each with its explanation.
	Explained []Explained

	report string
	ended  error
}

func (e StuckError) Error() string { return printable.Cap(e.report) }

// GomegaString keeps Gomega from printing every field after the message.
func (StuckError) GomegaString() string { return "" }

func (e StuckError) Unwrap() error { return e.ended }

// stuck returns a StuckError that explains why the targets still exist, or nil if they
// have gone after all.
func (c Cluster) stuck(ctx context.Context, targets []kube.Object, ended error, waited string) error {
	var reports []string
	var explained []Explained
	for i, target := range targets {
		if len(reports) == maxExplained || i > 0 && ctx.Err() != nil {
			reports = append(reports, fmt.Sprintf("and up to %d more objects", len(targets)-i))
			break
		}
		subject := headline(target)
		o, exists, err := c.Client.Get(ctx, target.Kind, target.Namespace, target.Name, target.UID)
		switch {
		case err != nil:
			reports = append(reports, fmt.Sprintf("%s may still exist after %s:\n  %s: cannot be read: %v", subject, waited, target, printable.Error(err)))
		case exists && o.Terminating():
			why := c.Explain(ctx, o)
			explained = append(explained, Explained{Object: o, Why: why})
			reports = append(reports, fmt.Sprintf("%s is still terminating after %s:\n%s%s", subject, waited, c.troubles(o), why))
		case exists:
			reports = append(reports, fmt.Sprintf("%s still exists after %s:\n%s%s", subject, waited, c.troubles(o), c.Explain(ctx, o)))
		}
	}
	if len(reports) == 0 {
		return nil
	}
	return StuckError{Explained: explained, report: strings.Join(reports, "\n"), ended: ended}
}
