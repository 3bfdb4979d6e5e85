package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// ErrNotReady is to be wrapped by the cause of a context that limits AwaitStart.
var ErrNotReady = errors.New("not ready")

// A Spec describes a Component.
type Spec struct {
	// Program names it in messages, and Name names its files.
	Program, Name string
	// Consequence says what a test will notice if it dies.
	Consequence string

	Binary   string
	Args     func(kubeconfig string) []string
	Out, Err io.Writer
	// Config has the credentials of the process. Client makes the Component's own requests.
	Config *rest.Config
	Client *kube.Client

	Guard  *process.Guard
	Logger *logging.Logger
}

// A Run says what goes with one launch of a Component's process.
type Run struct {
	// AwaitReady returns once the process works.
	AwaitReady func(context.Context, *process.Process) error
	// OnceReady and Throughout may be nil. Their context ends with the process.
	OnceReady, Throughout func(context.Context)
}

// A Component is a Kubernetes program that runs beside the API server, across all its restarts:
// a kube-controller-manager, or the scheduler.
type Component struct {
	*Supervisor
	spec    Spec
	command process.Command

	stop    context.CancelFunc
	running errgroup.Group
	// started is set once AwaitStart has returned. Until then, a death is its error to report.
	started atomic.Bool
}

// NewComponent prepares a Component's files.
func NewComponent(spec Spec) (*Component, error) {
	kubeconfig := spec.kubeconfig()
	if err := kube.WriteConfig(kubeconfig, spec.Config); err != nil {
		return nil, err
	}
	log, err := spec.Guard.Log(spec.Name)
	if err != nil {
		return nil, err
	}
	// The binary's path and the caller's flags may be relative. Capture the working directory now,
	// because a test may change it before the process restarts.
	dir, _ := os.Getwd()
	command := process.Command{Path: spec.Binary, Args: spec.Args(kubeconfig), Dir: dir, Log: log, Out: spec.Out, Err: spec.Err}
	return &Component{Supervisor: New(), spec: spec, command: command, stop: func() {}}, nil
}

func (s Spec) kubeconfig() string { return filepath.Join(s.Guard.Dir(), s.Name+".kubeconfig") }

// Kubeconfig returns the path of the file with the process's credentials.
func (c *Component) Kubeconfig() string { return c.spec.kubeconfig() }

// Start keeps the process running until Stop, and returns at once. prepare is called before each
// launch, once the API server is healthy.
func (c *Component) Start(prepare func(context.Context) Run) {
	lifetime, stop := context.WithCancel(context.Background())
	c.stop = stop
	c.running.Go(func() error {
		c.restartAfterOutages(lifetime)
		return nil
	})
	c.running.Go(func() error {
		death := c.Supervise(lifetime, func(ctx context.Context) error { return c.launch(ctx, prepare) }, c.logRetry)
		if death == nil || !c.started.Load() {
			return nil
		}
		c.spec.Logger.Error(death, c.spec.Program+" has died; "+c.spec.Consequence)
		return death
	})
}

func (c *Component) logRetry(exit error) {
	c.spec.Logger.Info(c.spec.Program+" failed to start; trying again", "reason", exit.Error())
}

func (c *Component) launch(ctx context.Context, prepare func(context.Context) Run) error {
	c.spec.Client.AwaitHealth(ctx)
	run := prepare(ctx)
	return c.spec.Guard.RunWith(ctx, c.command, func(ctx context.Context, p *process.Process) error {
		if err := run.AwaitReady(ctx, p); err != nil {
			return err
		}
		c.SetReady(ctx)
		if run.OnceReady != nil {
			run.OnceReady(ctx)
		}
		return nil
	}, func(ctx context.Context, _ *process.Process) error {
		if run.Throughout != nil {
			run.Throughout(ctx)
		}
		return nil
	})
}

// restartAfterOutages restarts the process when the API server goes down. It would otherwise back
// off for up to a minute after the server is back. Any watch shows an outage, and PriorityClasses
// are few and seldom change.
func (c *Component) restartAfterOutages(lifetime context.Context) {
	classes := c.spec.Client.Metadata.Resource(schedulingv1.SchemeGroupVersion.WithResource("priorityclasses"))
	kube.Follow(lifetime, classes, func(*metav1.PartialObjectMetadata, bool) {}, func(err error) {
		// A server that is restarted at once takes the request, and answers it while it is still starting.
		if kube.Unreachable(err) || !c.spec.Client.Healthy(lifetime) {
			c.Restart()
		}
	})
}

// AwaitStart is like AwaitReady, but adds the end of the process's log to an ErrNotReady. From
// then on, a death is logged, and is Stop's error.
func (c *Component) AwaitStart(ctx context.Context) error {
	err := c.AwaitReady(ctx)
	c.started.Store(c.Death() == nil)
	if death := c.Death(); death != nil {
		return death
	}
	if errors.Is(err, ErrNotReady) {
		return fmt.Errorf("%s is %w%s", c.spec.Program, err, process.Excerpt(c.command.Log.Text()))
	}
	return err
}

// Stop ends the process. It returns an error if the process had died since its start.
func (c *Component) Stop() error {
	c.stop()
	return c.running.Wait()
}
