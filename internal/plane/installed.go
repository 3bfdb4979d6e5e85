package plane

import (
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// SetCleanUp updates CleanUpAfterUse. The caller may change that field after Start, and envtest
// goes by its value at Stop.
func (p *Plane) SetCleanUp(cleanUp bool) { p.env.CRDInstallOptions.CleanUpAfterUse = cleanUp }

// Uninstall removes the CRDs that InstallCRDs was given, if CleanUpAfterUse asks for that.
func (p *Plane) Uninstall() error {
	if !p.env.CRDInstallOptions.CleanUpAfterUse {
		return nil
	}
	return envtest.UninstallCRDs(p.env.Config, envtest.CRDInstallOptions{CRDs: p.installed})
}

// Webhooks returns the webhooks that the caller's fields put into the cluster.
func (p *Plane) Webhooks() sweep.Webhooks {
	hooks := p.env.WebhookInstallOptions
	installed := sweep.Webhooks{CA: hooks.LocalServingCAData}
	for _, hook := range hooks.MutatingWebhooks {
		installed.Mutating = append(installed.Mutating, hook.Name)
	}
	for _, hook := range hooks.ValidatingWebhooks {
		installed.Validating = append(installed.Validating, hook.Name)
	}
	for _, crd := range p.installed {
		if kube.ConversionWebhook(crd) != "" {
			installed.Converting = append(installed.Converting, crd.Name)
		}
	}
	return installed
}
