package kube

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/cachebug"
)

const probePatience = 2 * time.Second

// ErrHanging is Probe's error when a dry run gets no answer and admission webhooks are configured.
var ErrHanging = fmt.Errorf("no answer in %s; is an admission webhook hanging?", probePatience)

// Probe makes a dry run. It gives up early, rather than wait out the time-out of a hanging webhook.
func (c *Client) Probe(ctx context.Context, dryRun func(context.Context) error) error {
	patient, cancel := context.WithTimeout(ctx, probePatience)
	defer cancel()
	err := dryRun(patient)
	if err != nil && patient.Err() != nil {
		if hooked, _ := c.HasAdmissionWebhooks(ctx); hooked {
			return ErrHanging
		}
	}
	return err
}

// HasAdmissionWebhooks reports whether the cluster has any admission webhook configuration.
func (c *Client) HasAdmissionWebhooks(ctx context.Context) (bool, error) {
	admission := c.AdmissionregistrationV1()
	mutating, err := admission.MutatingWebhookConfigurations().List(ctx, metav1.ListOptions{Limit: 1})
	if err != nil {
		return false, err
	}
	validating, err := admission.ValidatingWebhookConfigurations().List(ctx, metav1.ListOptions{Limit: 1})
	return err == nil && len(mutating.Items)+len(validating.Items) > 0, err
}

// admissionRefusal matches whole phrases, since an object's name may hold "webhook".
var admissionRefusal = regexp.MustCompile(`(admission|calling|conversion) webhook|' denied request`)

// RefusedByAdmission reports whether a webhook or an admission policy refused a request, or could
// not be reached. Only the error's message shows that.
func RefusedByAdmission(err error) bool {
	return err != nil && admissionRefusal.MatchString(err.Error())
}

// ConversionWebhook says where a CRD's conversion webhook is, or returns "".
func ConversionWebhook(crd *apiextensionsv1.CustomResourceDefinition) string {
	conversion := crd.Spec.Conversion
	if conversion == nil || conversion.Webhook == nil || conversion.Webhook.ClientConfig == nil {
		return ""
	}
	switch config := conversion.Webhook.ClientConfig; {
	case config.URL != nil:
		return *config.URL
	case config.Service != nil:
		return "Service " + QualifiedName(config.Service.Namespace, config.Service.Name)
	default:
		return ""
	}
}

// CacheBug returns a warning if the API server has the cache bug and a CRD that can set it off.
// It returns "" if that cannot be found out.
func (c *Client) CacheBug(ctx context.Context) string {
	info, err := c.Version(ctx)
	if err != nil {
		return ""
	}
	warning := cachebug.Warning(info.GitVersion)
	if warning == "" {
		return ""
	}
	crds, err := c.Extensions.ApiextensionsV1().CustomResourceDefinitions().List(ctx, metav1.ListOptions{})
	converts := func(crd apiextensionsv1.CustomResourceDefinition) bool { return ConversionWebhook(&crd) != "" }
	if err != nil || !slices.ContainsFunc(crds.Items, converts) {
		return ""
	}
	return warning
}

// BlamesConversion reports whether err, from listing a kind that has a conversion webhook, is
// that webhook's fault.
func BlamesConversion(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || strings.Contains(err.Error(), "conversion webhook")
}
