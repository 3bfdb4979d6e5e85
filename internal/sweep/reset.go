package sweep

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	maxObstacles = 30
	// policyRefresh is how long Reset waits after removing an admission policy. The API
	// server reloads its policies only once a second, and gives no sign that it has.
	policyRefresh = 1200 * time.Millisecond
)

// Reset removes every object that is neither in the baseline nor maintained by
// the control plane, and restores any simulated nodes.
func (s *Sweeper) Reset(ctx context.Context, baseline Baseline) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	r := reset{Sweeper: s, baseline: baseline, objects: tracker{Sweeper: s, since: *baseline.matched.Load()}}
	// obstacle is what blocked the last attempt that the deadline did not cut short.
	var obstacle error
	var policySeen time.Time
	err := kube.Poll(ctx, func() (bool, error) {
		left, complete, err := r.pass(ctx)
		if ctx.Err() == nil {
			obstacle = errors.Join(err, remaining(left))
		}
		if slices.ContainsFunc(left, isAdmissionPolicy) {
			policySeen = time.Now()
		}
		return complete && len(left) == 0 && err == nil && time.Since(policySeen) > policyRefresh, nil
	})
	if err != nil && obstacle != nil {
		lines := strings.Split(obstacle.Error(), "\n")
		return fmt.Errorf("reset did not finish: %w:\n  %s", err, strings.Join(lines[:min(len(lines), maxObstacles)], "\n  "))
	} else if err != nil {
		return err
	}
	if baseline.matched.Store(&r.objects.since); s.Nodes == nil {
		return nil
	}
	// This comes last, since a test's webhook or policy could have refused it.
	return s.Nodes.Restore(ctx)
}

func isAdmissionPolicy(o kube.Object) bool {
	return o.Kind.Group == admissionv1.GroupName && strings.Contains(o.Kind.Name, "AdmissionPolicy")
}

func remaining(left []kube.Object) error {
	if len(left) == 0 {
		return nil
	}
	return fmt.Errorf("%d objects remain, such as %s; is a webhook keeping it, or a controller re-creating it?", len(left), left[0])
}

type reset struct {
	*Sweeper
	baseline Baseline
	objects  tracker
}

// pass takes the next step in removing each unwanted object, and returns those objects.
// complete reports whether the search covered the whole cluster. Only then does an empty
// result mean that the reset is done.
func (r *reset) pass(ctx context.Context) (unwanted []kube.Object, complete bool, _ error) {
	api, err := r.Client.Discover(ctx)
	if err != nil {
		return nil, false, err
	}
	listing := r.objects.look(ctx, api, r.Writes.Works(ctx, r.Client))
	unwanted = kube.Filter(listing.Objects, func(o kube.Object) bool { return !r.baseline.keeps(o, r.Cluster) })
	removable, err := r.disown(ctx, listing.Objects, unwanted)
	errs := []error{err, kube.ForEach(removable, func(o kube.Object) error { return r.remove(ctx, o) })}
	for _, failed := range listing.Failed {
		errs = append(errs, failed, r.dropConversion(ctx, failed.Kind))
	}
	r.objects.advance(listing, unwanted)
	return unwanted, listing.complete, errors.Join(errs...)
}

// disown removes references to unwanted owners from the objects that are kept, so that the garbage
// collector does not delete those too. It returns the unwanted objects that are now safe to remove.
func (r *reset) disown(ctx context.Context, objects, unwanted []kube.Object) ([]kube.Object, error) {
	going := sets.New[types.UID]()
	for _, o := range unwanted {
		going.Insert(o.UID)
	}
	isGoing := func(owner metav1.OwnerReference) bool { return going.Has(owner.UID) }
	adopted := kube.Filter(objects, func(o kube.Object) bool { return !going.Has(o.UID) && slices.ContainsFunc(o.OwnerReferences, isGoing) })
	err := kube.ForEach(adopted, func(o kube.Object) error {
		return r.Client.SetOwners(ctx, o, slices.DeleteFunc(slices.Clone(o.OwnerReferences), isGoing), metav1.PatchOptions{})
	})
	if err != nil {
		for _, o := range adopted {
			for _, owner := range o.OwnerReferences {
				going.Delete(owner.UID)
			}
		}
	}
	return kube.Filter(unwanted, func(o kube.Object) bool { return going.Has(o.UID) }), err
}

func (r *reset) remove(ctx context.Context, o kube.Object) error {
	if !o.Terminating() || o.InGracePeriod() {
		return r.Client.Delete(ctx, o, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0), PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)})
	}
	// Keep a CRD's clean-up finalizer. Without it, the CRD's objects would stay in etcd,
	// and reappear under a new CRD of the same name.
	needed := slices.DeleteFunc(slices.Clone(o.Finalizers), func(name string) bool {
		return !o.Kind.Is(kube.CRDResource) || name != apiextensionsv1.CustomResourceCleanupFinalizer
	})
	if len(needed) < len(o.Finalizers) {
		// If a test has finalized a namespace by hand, the objects left in it cannot be changed
		// until the namespace exists again. A later attempt removes the namespace again.
		if o.Namespace != "" {
			if err := r.Client.EnsureNamespace(ctx, o.Namespace); err != nil {
				return err
			}
		}
		return r.Client.SetFinalizers(ctx, o, needed, metav1.PatchOptions{})
	}
	if !o.Kind.Is("namespaces") {
		return nil
	}
	r.Sweep(o)
	namespace, err := r.Client.CoreV1().Namespaces().Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil || namespace.UID != o.UID || slices.Contains(namespace.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return nil //nolint:nilerr // The next pass sees whether it is still there.
	}
	namespace.Spec.Finalizers = nil
	_, err = r.Client.CoreV1().Namespaces().Finalize(ctx, namespace, metav1.UpdateOptions{})
	return err
}

// dropConversion makes the objects of an unwanted CRD readable when its webhook is gone.
func (r *reset) dropConversion(ctx context.Context, kind kube.Kind) error {
	crds := r.Client.Extensions.ApiextensionsV1().CustomResourceDefinitions()
	crd, err := crds.Get(ctx, kind.GroupResource().String(), metav1.GetOptions{})
	if err != nil || r.baseline.uids.Has(crd.UID) || r.baseline.launched || kube.ConversionWebhook(crd) == "" {
		return nil //nolint:nilerr // The failure to list is reported already.
	}
	crd.Spec.Conversion = nil
	_, err = crds.Update(ctx, crd, metav1.UpdateOptions{})
	return err
}
