package kcmenv_test

import (
	"context"
	"errors"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestDeleteAndWaitWaitsAtAnyDepth(t *testing.T) {
	env, c, ns := stock.use(t)
	owner, other := c.Add(kit.Custom("Gadget", "", ns)), c.Add(kit.ConfigMap(ns, "other"))
	left, right := c.Add(kit.Custom("Widget", ns, "left"), owner), c.Add(kit.ConfigMap(ns, "right"), owner)
	grandchild := c.Add(kit.Held(kit.ConfigMap(ns, "grandchild")), left, right)
	shared := c.Add(kit.ConfigMap(ns, "shared"), owner, other)

	done := make(chan error, 1)
	go func() { done <- env.DeleteAndWait(kit.Within(t, 2*time.Minute), kit.Custom("Gadget", "", ns)) }()
	c.AwaitTerminating(grandchild)
	// This one did not exist when the wait began.
	latecomer := c.Add(kit.Held(kit.ConfigMap(ns, "latecomer")), grandchild)
	c.Release(grandchild)
	c.AwaitTerminating(latecomer)
	c.Cascade(ns)
	if len(done) > 0 {
		t.Fatalf("it returned %v while a dependent remained", <-done)
	}
	c.Release(latecomer)
	kit.Must(t, <-done)
	c.WantGone(owner, left, right, grandchild, latecomer)
	c.WantPresent(shared)

	kit.Must(t, env.DeleteAndWait(t.Context(), owner))
	kit.Must(t, env.DeleteAndWait(t.Context(), kit.ConfigMap(ns, "never-there")))
	kit.WantError(t, env.DeleteAndWait(t.Context(), (*corev1.Pod)(nil)), "is nil")
}

func TestDeleteAndWaitExplainsADependentThatSticks(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	stuck := c.Add(kit.Held(kit.ConfigMap(ns, "stuck")), c.Add(kit.ConfigMap(ns, "child"), owner))
	defer c.Release(stuck)
	ctx, cancel := context.WithCancel(t.Context())
	done := make(chan error, 1)
	go func() { done <- env.DeleteAndWait(ctx, owner) }()
	c.AwaitTerminating(stuck)
	cancel()
	if err := <-done; !errors.Is(err, context.Canceled) || kit.Lacks(err.Error(), ns+`/stuck: finalizer "example.com/cleanup" remains`) != nil {
		t.Errorf("got %v, want the cancellation and its cause", err)
	}
}

func TestDeleteAndWaitHonoursItsOptions(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	c.Cascade(ns)
	kit.Must(t, env.DeleteAndWait(t.Context(), owner, client.DryRunAll))
	if err := env.DeleteAndWait(t.Context(), owner, client.Preconditions{ResourceVersion: ptr.To("1")}); !apierrors.IsConflict(err) {
		t.Errorf("got %v, want the precondition to fail", err)
	}
	c.WantPresent(owner)
	kit.Must(t, env.DeleteAndWait(t.Context(), owner, client.PropagationPolicy(orphan)))
	c.WantPresent(child)

	successor := c.Add(kit.ConfigMap(ns, "owner"))
	kit.Must(t, env.DeleteAndWait(t.Context(), owner))
	c.WantPresent(successor)

	// The API server's default for a Job would orphan this.
	_, template := podTemplate("once")
	template.Spec.RestartPolicy = corev1.RestartPolicyNever
	job := c.Add(&batchv1.Job{ObjectMeta: kit.Meta(ns, "once"), Spec: batchv1.JobSpec{Template: template}})
	result := c.Add(kit.ConfigMap(ns, "result"), job)
	kit.Must(t, env.DeleteAndWait(t.Context(), job))
	c.WantGone(job, result)
}

func TestDeleteAndWaitAfterAnEarlierDelete(t *testing.T) {
	env, c, ns := stock.use(t)
	owner := c.Add(kit.ConfigMap(ns, "owner"))
	child := c.Add(kit.ConfigMap(ns, "child"), owner)
	grandchild := c.Add(kit.Held(kit.ConfigMap(ns, "grandchild")), child)
	c.Remove(owner)
	c.AwaitTerminating(grandchild)
	for _, named := range []client.Object{owner, kit.ConfigMap(ns, "owner")} {
		kit.WantError(t, env.DeleteAndWait(kit.Within(t, 3*time.Second), named), ns+`/grandchild: finalizer "example.com/cleanup" remains`)
	}
	c.Release(grandchild)
	kit.Must(t, env.DeleteAndWait(t.Context(), owner))
}
