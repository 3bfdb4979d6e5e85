package cluster

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/interrupt"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/settle"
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

// Why explains the state of one object. kind may have any form that kubectl accepts.
func (c *Cluster) Why(ctx context.Context, kind, namespace, name string) (string, error) {
	o, err := c.client.Lookup(ctx, kind, namespace, name)
	if err != nil {
		return "", err
	}
	return printable.Cap(c.reports.Why(ctx, o)), nil
}

// Observed returns a copy of a client's config, through which a NotFound is explained, and a watch and a test's failure are noticed.
func (c *Cluster) Observed(config *rest.Config) *rest.Config {
	return observed(config, c.reports.Record, c.reports.Operator, c.reports.Hooks)
}

// hookTime is how much time a request must have left, for a report to be gathered before it.
const hookTime = 3 * time.Second

func observed(config *rest.Config, record *deletions.Record, o *operator.Operator, hooks *caller.Hooks) *rest.Config {
	config = kube.Intercept(config, func(r *http.Request, next http.RoundTripper) (*http.Response, error) {
		if deadline, limited := r.Context().Deadline(); !audit.FromOperator(r) && (!limited || time.Until(deadline) > hookTime) {
			hooks.Run()
		}
		return next.RoundTrip(r)
	})
	return o.Observed(record.Explaining(config))
}

// BeforeUse must be called before a test does anything to the cluster other than through a config
// from Observed. If the test has failed, its report is gathered first.
func (c *Cluster) BeforeUse() { c.reports.Hooks.Run() }

// Subject returns the part of the cluster that a test waits for to settle.
func (c *Cluster) Subject(test scope.Test) settle.Subject {
	return settle.Subject{
		Test: test, Covers: c.Namespaces().UsedBy(test), Own: c.Namespaces().Own(test),
		Operator: c.Operator(), Activity: c.Activity, Client: c.client,
	}
}

// Refusal returns the refusal, with an answer, of a verb on the objects that a caller's object stands for.
func (c *Cluster) Refusal(ctx context.Context, verb string, object client.Object, answer error) (faults.Refusal, error) {
	kind, err := c.reports.KindOf(ctx, c.scheme, object)
	if err != nil {
		return faults.Refusal{}, err
	}
	target := kube.Named(kind, "", object.GetName())
	if kind.Namespaced {
		target.Namespace = object.GetNamespace()
	}
	return faults.NewRefusal(verb, audit.RefOf(target), answer)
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
	return c.Observed(config), nil
}

// CreateNamespace creates a namespace for a test. It is the test's from before it exists, so that no
// other test's manager ever takes it for its own. The caller must end it, unless there is an error.
func (c *Cluster) CreateNamespace(ctx context.Context, test scope.Test, name string) (*corev1.Namespace, error) {
	if err := c.Claim(ctx, name); err != nil {
		return nil, err
	}
	c.Namespaces().Add(name, test)
	interrupt.Touch(ctx, c.Operator(), kube.Named(kube.NamespaceKind(), "", name))
	namespace, err := c.client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	if err != nil {
		c.Namespaces().End(name)
	}
	return namespace, err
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
