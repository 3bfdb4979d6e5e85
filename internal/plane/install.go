package plane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/manifest"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// crdPoll is how often to check that new CRDs are served, on a cluster that kcmenv started. Most of
// envtest's default of 100 ms would be spent idle.
const crdPoll = 10 * time.Millisecond

// ReadManifests gathers the CRDs and webhooks to install. It comes before any process
// starts, so that a bad file is reported at once.
func (p *Plane) ReadManifests() (err error) {
	env, crds, hooks := &p.env, &p.env.CRDInstallOptions, &p.env.WebhookInstallOptions
	given := slices.Concat(crds.CRDs, env.CRDs)
	if slices.Contains(given, nil) || slices.Contains(hooks.MutatingWebhooks, nil) || slices.Contains(hooks.ValidatingWebhooks, nil) {
		return errors.New("one of the CRDs or webhook configurations to install is nil; remove it")
	}
	// Clear UIDs and resource versions. The caller may be reusing objects that were installed
	// before, by this Environment or another, and they still have their old ones.
	crds.CRDs = manifest.LastOfEachName(given)
	for i, crd := range crds.CRDs {
		crds.CRDs[i] = crd.DeepCopy()
		crds.CRDs[i].UID, crds.CRDs[i].ResourceVersion = "", ""
	}
	for _, hook := range hooks.MutatingWebhooks {
		hook.UID, hook.ResourceVersion = "", ""
		for i := range hook.Webhooks {
			watch(&p.filled, &hook.Webhooks[i].ClientConfig)
		}
	}
	for _, hook := range hooks.ValidatingWebhooks {
		hook.UID, hook.ResourceVersion = "", ""
		for i := range hook.Webhooks {
			watch(&p.filled, &hook.Webhooks[i].ClientConfig)
		}
	}
	crds.Paths, crds.ErrorIfPathMissing = append(append([]string{}, crds.Paths...), env.CRDDirectoryPaths...), env.ErrorIfCRDPathMissing
	if p.crdsInFiles, err = manifest.CRDs(crds.Paths, crds.ErrorIfPathMissing); err != nil {
		return err
	}
	inFiles, err := manifest.ReadWebhooks(hooks.Paths, !hooks.IgnoreErrorIfPathMissing)
	hooks.MutatingWebhooks = append(slices.Clip(hooks.MutatingWebhooks), inFiles.Mutating...)
	hooks.ValidatingWebhooks = append(slices.Clip(hooks.ValidatingWebhooks), inFiles.Validating...)
	return err
}

// InstallCRDs and then InstallWebhooks take the same steps as envtest's Start.
func (p *Plane) InstallCRDs(ctx context.Context, guard *process.Guard) (err error) {
	env, hooks, admin := &p.env, &p.env.WebhookInstallOptions, obeying(ctx, p.env.Config)
	env.Scheme = cmp.Or(env.Scheme, scheme.Scheme)
	p.keepWebhookAddress()
	// ReadManifests has read the files already, so hide their paths from envtest.
	paths := hooks.Paths
	hooks.Paths, hooks.LocalServingCertDir = nil, ""
	err = hooks.PrepWithoutInstalling()
	hooks.Paths = paths
	if hooks.LocalServingCertDir != "" {
		guard.Adopt(hooks.LocalServingCertDir)
	}
	if err != nil {
		return err
	}

	env.CRDInstallOptions.Scheme, env.CRDInstallOptions.WebhookOptions = cmp.Or(env.CRDInstallOptions.Scheme, env.Scheme), *hooks
	options := env.CRDInstallOptions
	options.Paths, options.CRDs = nil, append(slices.Clip(options.CRDs), p.crdsInFiles...)
	if len(p.parts) > 0 || p.adopted {
		options.PollInterval = cmp.Or(options.PollInterval, crdPoll)
	}
	var installed []*apiextensionsv1.CustomResourceDefinition
	if installed, err = envtest.InstallCRDs(admin, options); installed != nil {
		env.CRDs, p.installed = installed, installed
	}
	if err != nil {
		return fmt.Errorf("install the CRDs: %w", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// InstallWebhooks needs a healthy API server. One that is starting could be refused its own objects.
func (p *Plane) InstallWebhooks(ctx context.Context) error {
	if err := p.env.WebhookInstallOptions.Install(obeying(ctx, p.env.Config)); err != nil {
		return fmt.Errorf("install the webhooks: %w", cmp.Or(context.Cause(ctx), err))
	}
	return nil
}

// obeying returns a config whose requests end with ctx, since envtest's functions take no context.
func obeying(ctx context.Context, config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	// envtest's wait for CRDs ignores failed requests, but gives up on an unusable config. So the
	// config is spoiled once ctx has ended.
	spoil := sync.OnceFunc(func() { config.Host = "https://cancelled start" })
	config.Wrap(func(next http.RoundTripper) http.RoundTripper {
		return kube.RoundTripperFunc(func(request *http.Request) (*http.Response, error) {
			if ctx.Err() != nil {
				spoil()
			}
			return kube.WithContext(ctx, next).RoundTrip(request)
		})
	})
	return config
}
