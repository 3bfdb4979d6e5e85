package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
)

// WaitForDeletion waits until the objects are gone, or says why they are not.
func (c *Cluster) WaitForDeletion(ctx context.Context, objects ...client.Object) error {
	return c.waited(c.reports.WaitForDeletion(ctx, c.scheme, objects...))
}

// WaitForReady waits until the objects are ready, or says why they are not.
func (c *Cluster) WaitForReady(ctx context.Context, objects ...client.Object) error {
	return c.reports.WaitForReady(ctx, c.scheme, objects...)
}

// DeleteAndWait deletes an object, and waits for it and for the dependents that are deleted
// with it.
func (c *Cluster) DeleteAndWait(ctx context.Context, object client.Object, options metav1.DeleteOptions) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	orphaning := ptr.Deref(options.OrphanDependents, ptr.Deref(options.PropagationPolicy, "") == metav1.DeletePropagationOrphan) //nolint:staticcheck // Raw options may have it.
	if !orphaning && options.PropagationPolicy == nil {
		// A Job and a ReplicationController would orphan their pods by default.
		options.PropagationPolicy, options.OrphanDependents = ptr.To(metav1.DeletePropagationBackground), nil //nolint:staticcheck // The API server refuses both together.
	}
	family, err := c.reports.FamilyOf(ctx, c.scheme, object, !orphaning)
	if family == nil {
		return err
	}
	if err := c.client.Delete(ctx, family.Root, options); err != nil {
		return fmt.Errorf("delete %s: %w", family.Root, printable.Error(err))
	} else if len(options.DryRun) > 0 {
		return nil
	}
	err = family.Wait(ctx)
	for _, unlisted := range family.Unlisted {
		c.logger.Warn(unlisted, "DeleteAndWait cannot see, or wait for, any "+unlisted.Kind.GroupResource().String())
	}
	return c.waited(err)
}

// waited finishes a wait for deletion, and returns the wait's error. It catches up with the
// audit log, so that what the controllers did is logged before the wait returns.
func (c *Cluster) waited(err error) error {
	c.reports.Record.CatchUp()
	c.reports.NoteWait(err)
	return err
}

// SetPodState sets the state of a pod, of a workload's live pods, or of a namespace's pods.
func (c *Cluster) SetPodState(ctx context.Context, object client.Object, text string) error {
	began := time.Now()
	state, err := kubelet.ParseState(text)
	if err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	targets, err := c.reports.Name(ctx, c.scheme, object)
	if err != nil {
		return fmt.Errorf("set the state of pods: %w", err)
	}
	err = c.Steer(ctx, nodes.Wish{Target: targets[0], PodState: state})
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
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	err := c.Steer(ctx, nodes.NodeWish(name, ready))
	if errors.As(err, &nodes.LateError{}) {
		err = fmt.Errorf("%w: %w", err, ctx.Err())
	}
	if err != nil {
		return fmt.Errorf("set the state of node %q: %w", name, printable.Error(err))
	}
	return nil
}

// Why explains the state of one object. kind may have any form that kubectl accepts.
func (c *Cluster) Why(ctx context.Context, kind, namespace, name string) (string, error) {
	o, err := c.client.Lookup(ctx, kind, namespace, name)
	if err != nil {
		return "", err
	}
	return c.reports.Why(ctx, o), nil
}

// Explaining returns a client's config with the transport that explains a NotFound.
func (c *Cluster) Explaining(config *rest.Config) *rest.Config {
	return c.reports.Record.Explaining(config)
}

// Denials returns what RBAC has refused.
func (c *Cluster) Denials() ([]rbac.Denial, error) {
	if off := c.reports.Log.Off(); off != nil {
		return nil, fmt.Errorf("denials cannot be observed, because %w", off)
	}
	broken := c.reports.Log.Check(context.Background(), c.client)
	denials := c.reports.Denials.Since(time.Time{})
	if err := cmp.Or(c.reports.Log.Lost(), broken); err != nil {
		return denials, fmt.Errorf("some denials cannot be observed: %w", err)
	}
	return denials, nil
}

// AccountConfig returns a config that acts as a service account.
func (c *Cluster) AccountConfig(ctx context.Context, account types.NamespacedName, manifests []string) (*rest.Config, error) {
	config, err := rbac.Request{
		Account: account, Manifests: manifests, Client: c.client, Config: c.admin,
		Aggregates: c.SetsUp(ctx, controllers.ClusterRoleAggregation), Grant: c.Grant,
	}.AccountConfig(ctx)
	if err != nil {
		return nil, err
	}
	return c.Explaining(config), nil
}

// CreateNamespace creates a namespace with a generated name.
func (c *Cluster) CreateNamespace(ctx context.Context, prefix string) (*corev1.Namespace, error) {
	namespace, err := c.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: prefix}}, metav1.CreateOptions{})
	if err != nil {
		return nil, err
	}
	return namespace, c.Claim(ctx, namespace.Name)
}

// AwaitNamespace waits for what the controllers put into a new namespace.
func (c *Cluster) AwaitNamespace(ctx context.Context, name string) error {
	return kcm.AwaitNamespace(ctx, c.client, func(controller string) bool { return c.SetsUp(ctx, controller) }, name, c.logger)
}

// RemoveNamespace deletes a namespace and waits until it is gone. On a cluster that kcmenv started,
// it empties and finalizes the namespace without waiting for the namespace controller.
func (c *Cluster) RemoveNamespace(ctx context.Context, namespace *corev1.Namespace) error {
	o := kube.Object{Kind: kube.NamespaceKind(), ObjectMeta: namespace.ObjectMeta}
	if err := c.client.Delete(ctx, o, metav1.DeleteOptions{}); err != nil {
		return err
	}
	if err := c.Sweep(ctx, o); err != nil {
		return err
	}
	return c.WaitForDeletion(ctx, namespace)
}
