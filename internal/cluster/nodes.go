package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// startNodes registers the simulated nodes and starts the scheduler, without waiting for
// it. It must run before the caller's webhooks are installed, because those are not served
// yet and could refuse a node.
func (c *Cluster) startNodes(ctx context.Context) error {
	out, errOut := c.config.Output(nil, nil)
	started, err := nodes.Start(ctx, nodes.Options{
		Count: c.config.Nodes, Server: c.server.Facts(), Client: c.client,
		SchedulerBinary: c.schedulerBinary, SchedulerConfig: c.server.Scheduler, Out: out, Err: errOut,
		Guard: c.guard, Timeout: c.config.StartTimeout, Logger: c.logger,
	})
	if err != nil {
		return err
	}
	c.nodes = started
	c.onStop(started.Stop)
	return nil
}

func (c *Cluster) awaitScheduler(ctx context.Context) error { return c.nodes.AwaitStart(ctx) }

type ownNodes struct{ nodes.Nodes }

func (n ownNodes) SetPodState(ctx context.Context, target kube.Object, state kubelet.State) error {
	return n.Steer(ctx, nodes.Wish{Target: target, PodState: state}, &nodes.Journal{})
}

func (n ownNodes) SetNodeReady(ctx context.Context, name string, ready bool) error {
	return n.Steer(ctx, nodes.NodeWish(name, ready), &nodes.Journal{})
}

// simulated returns the simulated nodes, or an error that says why there are none.
func (c *Cluster) simulated() (attach.Nodes, error) {
	switch {
	case c.guest != nil && c.guest.Nodes > 0:
		return c.guest, nil
	case c.guest != nil:
		return nil, errors.New("the attached cluster has no simulated nodes; " + startItWith(c.guest.Verb, "--nodes 3"))
	case c.Existing():
		return nil, errors.New("kcmenv does not simulate the nodes of an existing cluster; unset UseExistingCluster and USE_EXISTING_CLUSTER, and set Nodes or KCM_NODES")
	default:
		return ownNodes{c.nodes}, nil
	}
}

// SetPodState sets the state of a pod, of a workload's live pods, or of a namespace's pods.
func (c *Cluster) SetPodState(ctx context.Context, object client.Object, text string) error {
	began := time.Now()
	state, err := kubelet.ParseState(text)
	simulated, lacking := c.simulated()
	if err := errors.Join(err, lacking); err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	targets, err := c.explainer().Name(ctx, c.scheme, object)
	if err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	err = simulated.SetPodState(ctx, targets[0], state)
	if late := (nodes.LateError{}); errors.As(err, &late) {
		return c.explainer().Late(ctx, fmt.Sprintf("%s has not reached the state %s", targets[0], state), began, late.Objects)
	} else if err != nil {
		return fmt.Errorf("set %s to %s: %w", targets[0], state, printable.Error(err))
	}
	return nil
}

// SetNodeReady takes a simulated node down, or brings it back.
func (c *Cluster) SetNodeReady(ctx context.Context, name string, ready bool) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	simulated, err := c.simulated()
	if err == nil {
		err = simulated.SetNodeReady(ctx, name, ready)
	}
	if errors.As(err, &nodes.LateError{}) {
		err = fmt.Errorf("%w: %w", err, ctx.Err())
	}
	if err != nil {
		return fmt.Errorf("set the state of node %q: %w", name, printable.Error(err))
	}
	return nil
}
