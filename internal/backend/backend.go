// Package backend does what only the process that runs a cluster may do. A cluster has one
// [Backend], which is chosen when it starts:
//
//   - a [Suite] of a [Local] cluster, which this process runs;
//   - a guest's connection to its host, from package attach, which leads to a Suite there;
//   - [Foreign], for a cluster that kcmenv did not start, which refuses with the reason.
package backend

import (
	"context"
	"errors"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// A Backend is one suite's way to the privileged side of a cluster.
type Backend interface {
	Features() Features
	// Status tells what a controller, or the scheduler, is doing.
	Status(controller string) controllers.Status
	// SetsUp reports whether a controller that sets things up by itself is at work, such as the one
	// that makes each namespace's default account.
	SetsUp(ctx context.Context, controller string) bool

	// StartControllers starts cfg's controllers again after StopControllers, which returns an error
	// if one of their processes had died.
	StartControllers(ctx context.Context, cfg config.Config) error
	StopControllers() error
	// PauseCollector returns once the garbage collector has stopped, and ResumeCollector once it works.
	PauseCollector(context.Context) error
	ResumeCollector(context.Context) error

	// Sweep starts emptying and finalizing a terminating namespace, where that is allowed.
	Sweep(ctx context.Context, namespace kube.Object) error
	// Steer returns once pods or a node are in the state that is wished for.
	Steer(context.Context, nodes.Wish) error
	// Grant applies an account's roles, in place of those that it was granted before.
	Grant(context.Context, rbac.Grant) error

	// Install says which webhooks the suite has installed, or has tried to.
	Install(context.Context, sweep.Webhooks) error
	// TakeBaseline makes the present state the one that Reset goes back to.
	TakeBaseline(context.Context) error
	Reset(context.Context) error

	// Activity tells what the cluster has left to do.
	Activity(context.Context, activity.Query) (activity.Activity, error)

	// Claim marks a namespace as belonging to one of the suite's tests. ClaimedByOthers returns
	// those of other suites, which this one leaves alone.
	Claim(ctx context.Context, namespace string) error
	ClaimedByOthers(context.Context) []string
}

// Features are what a cluster has.
type Features struct {
	// Foreign is set if kcmenv did not start the cluster.
	Foreign bool
	// Controllers lists the controllers that kcmenv runs. Available lists all that the binary has,
	// and is empty if that is unknown.
	Controllers, Available []string
	// Binary is the path of the kube-controller-manager that this process runs now, or "".
	Binary string `json:"-"`

	Nodes                                    int
	FastNamespaceDeletion, FinishPodDeletion bool
	// PodsFirst is set if the namespace controller deletes nothing else while a pod remains.
	PodsFirst bool
}

// These errors are about the controller manager.
var (
	ErrRunning   = errors.New("the controller manager is already running; Stop it first")
	ErrNoManager = errors.New("no controller manager is running: it is not started, KCM_CONTROLLERS is none, " +
		"or the cluster is an existing one that the kcmenv command did not start")
	ErrExisting = errors.New("refusing to start controllers on an existing cluster, which has its own; " +
		"unset UseExistingCluster, or leave ControllerManager alone")
)
