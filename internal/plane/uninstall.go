package plane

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
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// SetCleanUp takes the present value of CleanUpAfterUse, which is the one that counts in envtest.
func (p *Plane) SetCleanUp(cleanUp bool) { p.env.CRDInstallOptions.CleanUpAfterUse = cleanUp }

// Uninstall removes the CRDs that Install was given, if CleanUpAfterUse asks for that.
func (p *Plane) Uninstall() error {
	if !p.env.CRDInstallOptions.CleanUpAfterUse {
		return nil
	}
	return envtest.UninstallCRDs(p.env.Config, envtest.CRDInstallOptions{CRDs: p.installed})
}

// RemoveWebhooks removes the admission and conversion webhooks that Install put into a cluster
// that lives on, where nobody will serve them. One that another suite has since replaced has
// that suite's CA, and stays.
func (p *Plane) RemoveWebhooks(ctx context.Context, c *kube.Client) error {
	hooks, admission := p.env.WebhookInstallOptions, c.AdmissionregistrationV1()
	ours := func(ca []byte) bool { return len(ca) > 0 && bytes.Equal(ca, hooks.LocalServingCAData) }
	var errs []error
	remove := func(name string, attempt func() error) {
		// If the cluster has gone, so have its webhooks.
		if err := client.IgnoreNotFound(retry.RetryOnConflict(retry.DefaultRetry, attempt)); err != nil && (!kube.Unreachable(err) || ctx.Err() != nil) {
			errs = append(errs, fmt.Errorf("remove the webhook of %s: %w", name, err))
		}
	}
	for _, hook := range hooks.MutatingWebhooks {
		remove(hook.Name, func() error {
			now, err := admission.MutatingWebhookConfigurations().Get(ctx, hook.Name, metav1.GetOptions{})
			if err != nil || slices.ContainsFunc(now.Webhooks, func(w admissionv1.MutatingWebhook) bool { return !ours(w.ClientConfig.CABundle) }) {
				return err
			}
			return admission.MutatingWebhookConfigurations().Delete(ctx, hook.Name, *metav1.NewRVDeletionPrecondition(now.ResourceVersion))
		})
	}
	for _, hook := range hooks.ValidatingWebhooks {
		remove(hook.Name, func() error {
			now, err := admission.ValidatingWebhookConfigurations().Get(ctx, hook.Name, metav1.GetOptions{})
			if err != nil || slices.ContainsFunc(now.Webhooks, func(w admissionv1.ValidatingWebhook) bool { return !ours(w.ClientConfig.CABundle) }) {
				return err
			}
			return admission.ValidatingWebhookConfigurations().Delete(ctx, hook.Name, *metav1.NewRVDeletionPrecondition(now.ResourceVersion))
		})
	}
	crds := c.Extensions.ApiextensionsV1().CustomResourceDefinitions()
	for _, crd := range p.installed {
		if kube.ConversionWebhook(crd) == "" {
			continue
		}
		remove(crd.Name, func() error {
			now, err := crds.Get(ctx, crd.Name, metav1.GetOptions{})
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
