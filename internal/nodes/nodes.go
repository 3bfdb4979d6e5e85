// Package nodes gives a cluster nodes that run no containers. It runs the real kube-scheduler, and
// simulates the kubelets, the node controller, a storage driver and a load balancer.
//
// To "steer" a pod or a node is to set, by an annotation, the state that it should be in.
package nodes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// Nodes are a cluster's simulated nodes, of which there may be none.
type Nodes interface {
	// AwaitStart returns once the scheduler works.
	AwaitStart(context.Context) error
	SchedulerStatus() controllers.Status
	// Steer returns once the objects show the wish. It notes in journal what it changes.
	Steer(ctx context.Context, wish Wish, journal *Journal) error
	// Undo puts back the states that a journal's steering replaced, unless they have been set since.
	Undo(context.Context, *Journal) error
	// Pending returns what the simulation has yet to do, if the API server's caches are current.
	Pending(context.Context, scope.Func) ([]Work, error)
	// Tends reports whether a pod has a simulated kubelet.
	Tends(pod kube.Object) bool
	// Provides reports whether an object is one that Restore brings back.
	Provides(kube.Object) bool
	// Restore undoes what tests have done to the nodes and the default StorageClass.
	Restore(context.Context) error
	// Stop returns an error if the scheduler had died.
	Stop() error
}

// Options are what Start needs.
type Options struct {
	Count  int
	Server flags.ServerFacts
	Client *kube.Client

	SchedulerBinary string
	SchedulerConfig *rest.Config
	Out, Err        io.Writer

	Guard *process.Guard
	// Timeout limits Start, and then AwaitStart.
	Timeout time.Duration
	Logger  *logging.Logger
}

// Start registers the nodes and the default StorageClass, and launches the scheduler.
func Start(ctx context.Context, o Options) (Nodes, error) {
	if o.Count == 0 {
		return None{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, o.Timeout)
	defer cancel()
	s, err := startSimulator(ctx, o)
	if err != nil {
		return nil, fmt.Errorf("simulate the nodes: %w", err)
	}
	return s, nil
}

// None is the Nodes of a cluster that has none.
type None struct{}

// AwaitStart implements Nodes.
func (None) AwaitStart(context.Context) error { return nil }

// SchedulerStatus implements Nodes.
func (None) SchedulerStatus() controllers.Status {
	return controllers.Status{Controller: binaries.Scheduler, State: controllers.Off}
}

// Steer implements Nodes.
func (None) Steer(context.Context, Wish, *Journal) error {
	return errors.New("the cluster has no simulated nodes; set Nodes or KCM_NODES, such as to 3, before Start")
}

// Undo implements Nodes.
func (None) Undo(context.Context, *Journal) error { return nil }

// Pending implements Nodes.
func (None) Pending(context.Context, scope.Func) ([]Work, error) { return nil, nil }

// Tends implements Nodes.
func (None) Tends(kube.Object) bool { return false }

// Provides implements Nodes.
func (None) Provides(kube.Object) bool { return false }

// Restore implements Nodes.
func (None) Restore(context.Context) error { return nil }

// Stop implements Nodes.
func (None) Stop() error { return nil }
