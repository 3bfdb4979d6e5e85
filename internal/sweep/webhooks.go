package sweep

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Webhooks lists the webhooks that one suite has installed in a cluster that outlives the suite.
type Webhooks struct {
	// Mutating and Validating are names of webhook configurations. Converting holds the
	// names of CRDs with a conversion webhook.
	Mutating, Validating, Converting []string
	// CA is the suite's CA bundle. If another suite has since replaced a webhook, the
	// webhook has a different bundle, and Remove leaves it alone.
	CA []byte
}

// Objects returns what Remove may delete or change.
func (w Webhooks) Objects() (objects []kube.Object) {
	add := func(kind kube.Kind, names []string) {
		for _, name := range names {
			objects = append(objects, kube.Named(kind, "", name))
		}
	}
	add(kube.Kind{GroupVersionResource: admissionv1.SchemeGroupVersion.WithResource("mutatingwebhookconfigurations")}, w.Mutating)
	add(kube.Kind{GroupVersionResource: admissionv1.SchemeGroupVersion.WithResource("validatingwebhookconfigurations")}, w.Validating)
	add(kube.CRDKind(), w.Converting)
	return objects
}

// Remove removes the webhooks, which nobody will serve any more.
func (w Webhooks) Remove(ctx context.Context, c *kube.Client) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	admission := c.AdmissionregistrationV1()
	ours := func(ca []byte) bool { return len(ca) > 0 && bytes.Equal(ca, w.CA) }
	var errs []error
	remove := func(name string, attempt func() error) {
		// If the cluster has gone, so have its webhooks.
		if err := client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, attempt)); err != nil && (!kube.Unreachable(err) || ctx.Err() != nil) {
			errs = append(errs, fmt.Errorf("remove the webhook of %s: %w", name, err))
		}
	}
	for _, name := range w.Mutating {
		remove(name, func() error {
			now, err := admission.MutatingWebhookConfigurations().Get(ctx, name, metav1.GetOptions{})
			if err != nil || slices.ContainsFunc(now.Webhooks, func(hook admissionv1.MutatingWebhook) bool { return !ours(hook.ClientConfig.CABundle) }) {
				return err
			}
			return admission.MutatingWebhookConfigurations().Delete(ctx, name, *metav1.NewRVDeletionPrecondition(now.ResourceVersion))
		})
	}
	for _, name := range w.Validating {
		remove(name, func() error {
			now, err := admission.ValidatingWebhookConfigurations().Get(ctx, name, metav1.GetOptions{})
			if err != nil || slices.ContainsFunc(now.Webhooks, func(hook admissionv1.ValidatingWebhook) bool { return !ours(hook.ClientConfig.CABundle) }) {
				return err
			}
			return admission.ValidatingWebhookConfigurations().Delete(ctx, name, *metav1.NewRVDeletionPrecondition(now.ResourceVersion))
		})
	}
	crds := c.Extensions.ApiextensionsV1().CustomResourceDefinitions()
	for _, name := range w.Converting {
		remove(name, func() error {
			now, err := crds.Get(ctx, name, metav1.GetOptions{})
			if err != nil || kube.ConversionWebhook(now) == "" || !ours(now.Spec.Conversion.Webhook.ClientConfig.CABundle) {
				return err
			}
			now.Spec.Conversion = nil
			_, err = crds.Update(ctx, now, metav1.UpdateOptions{})
			return err
		})
	}
	return errors.Join(errs...)
}
