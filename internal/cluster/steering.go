package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/interrupt"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// SetPodState sets the state of a pod, of a workload's live pods, or of a namespace's pods.
func (c *Cluster) SetPodState(ctx context.Context, object client.Object, text string) error {
	began := time.Now()
	state, err := kubelet.ParseRules(text)
	if err == nil && len(state) == 0 {
		err = errors.New("the state is empty; use PodReady to clear one")
	}
	if err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	targets, err := c.reports.Name(ctx, c.scheme, object)
	if err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	interrupt.Touch(ctx, c.Operator(), targets[0])
	err = c.Steer(ctx, nodes.Wish{Target: targets[0], Rules: state})
	if late := (nodes.LateError{}); errors.As(err, &late) {
		return c.reports.Late(ctx, fmt.Sprintf("%s has not reached the state %s", targets[0], state), began, late.Objects)
	}
	if err != nil {
		return fmt.Errorf("set %s to %s: %w", targets[0], state, printable.Error(err))
	}
	return nil
}

// SetNodeReady takes a simulated node down, or brings it back.
func (c *Cluster) SetNodeReady(ctx context.Context, name string, ready bool) error {
	if ready {
		return c.steerNode(ctx, nodes.NodeWish(name, kubelet.NodeReady))
	}
	return c.steerNode(ctx, nodes.NodeWish(name, kubelet.NodeNotReady))
}

// LoseNode makes a simulated node unreachable, and evicts its pods.
func (c *Cluster) LoseNode(ctx context.Context, name string) error {
	wish := nodes.NodeWish(name, kubelet.NodeUnreachable)
	wish.Evict = true
	return c.steerNode(ctx, wish)
}

// RecoverNode brings a lost node back, unless it has been deleted.
func (c *Cluster) RecoverNode(ctx context.Context, name string) error {
	_, exists, err := c.client.Get(ctx, kube.Core("Node", false), "", name, "")
	if !exists {
		return err
	}
	return c.SetNodeReady(ctx, name, true)
}

func (c *Cluster) steerNode(ctx context.Context, wish nodes.Wish) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	interrupt.Touch(ctx, c.Operator(), wish.Target)
	err := c.Steer(ctx, wish)
	if errors.As(err, &nodes.LateError{}) {
		err = fmt.Errorf("%w: %w", err, ctx.Err())
	}
	if err != nil {
		return fmt.Errorf("set the state of node %q: %w", wish.Target.Name, printable.Error(err))
	}
	return nil
}
