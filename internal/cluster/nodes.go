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
func (c *Cluster) startNodes(ctx context.Context) (err error) {
	if !c.config.HasNodes() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, c.config.StartTimeout)
	defer cancel()
	facts := c.server.Facts()
	if c.simulator, err = nodes.Start(ctx, c.client, c.config.Nodes, facts.IPFamilies()); err != nil {
		return fmt.Errorf("simulate the nodes: %w", err)
	}
	c.onStop(neverFails(c.simulator.Stop))
	out, errOut := c.config.Output(nil, nil)
	c.scheduler, err = nodes.StartScheduler(nodes.SchedulerOptions{
		Binary: c.schedulerBinary, Server: facts, Client: c.client, Config: c.server.Scheduler, Out: out, Err: errOut, Guard: c.guard, Logger: c.logger,
	})
	if err == nil {
		c.onStop(c.scheduler.Stop)
	}
	return err
}

func (c *Cluster) awaitScheduler(ctx context.Context) error {
	if c.scheduler == nil {
		return nil
	}
	return c.scheduler.AwaitStart(ctx, c.config.StartTimeout)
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
	case c.simulator == nil:
		return nil, errors.New("the cluster has no simulated nodes; set Nodes or KCM_NODES, such as to 3, before Start")
	default:
		return c.simulator, nil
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
