package kcmenv

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"runtime"
	"slices"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	maxFleetSize = 64
	// startsPerCore limits how many clusters start at once for each CPU core, so that the
	// API servers of a large fleet do not exceed their start time-out.
	startsPerCore = 2
)

// clusterName matches the names that are valid both as a kubeconfig context and as a folder name.
var clusterName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// A Fleet is a group of up to 64 clusters, keyed by name. A name consists of at most 63
// letters, digits, dots, dashes and underscores, and begins with a letter or digit.
//
// A member may be an existing cluster, and may be stopped separately from the others. If
// several members are existing clusters without a Config, each uses the kubeconfig context
// that has the member's name.
type Fleet map[string]*Environment

func (f Fleet) names() []string { return slices.Sorted(maps.Keys(f)) }

func (f Fleet) validate() error {
	if len(f) == 0 || len(f) > maxFleetSize {
		return fmt.Errorf("the fleet has %d clusters; it takes from 1 to %d", len(f), maxFleetSize)
	}
	// Members that share an Environment, APIServer or Etcd would overwrite each other's
	// ports and folders.
	owners := map[*Environment]string{}
	servers, etcds := map[*APIServer]string{}, map[*Etcd]string{}
	for _, name := range f.names() {
		env := f[name]
		if !clusterName.MatchString(name) {
			return fmt.Errorf("cluster name %q is unusable; use at most 63 letters, digits, dots, dashes and underscores, and begin with a letter or digit", name)
		} else if env == nil {
			return fmt.Errorf("cluster %q is nil; use &kcmenv.Environment{} for the defaults", name)
		}
		delete(servers, nil)
		delete(etcds, nil)
		if other := cmp.Or(owners[env], servers[env.ControlPlane.APIServer], etcds[env.ControlPlane.Etcd]); other != "" {
			return fmt.Errorf("clusters %q and %q share an Environment, APIServer or Etcd; give each its own", other, name)
		}
		owners[env], servers[env.ControlPlane.APIServer], etcds[env.ControlPlane.Etcd] = name, name, name
	}
	return nil
}

// Start starts the clusters concurrently. If one fails, Start stops the others and returns
// an error that names it. ctx limits only the start, and not how long the clusters run.
func (f Fleet) Start(ctx context.Context) error {
	if err := f.validate(); err != nil {
		return err
	}
	for _, name := range f.names() {
		if _, err := f[name].running(); err == nil {
			return fmt.Errorf("cluster %q is already running; Stop it first", name)
		}
	}
	f.separateWebhooks()
	variables := config.ReadVariables()
	// If several members used the kubeconfig's current context, they would all be the same
	// cluster. So each of them uses the context that has its name.
	unconfigured := slices.DeleteFunc(f.names(), func(name string) bool {
		return f[name].Config != nil || !variables.UsesExisting(f[name].UseExistingCluster)
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(max(4, startsPerCore*runtime.GOMAXPROCS(0)))
	for _, name := range f.names() {
		group.Go(func() error {
			if len(unconfigured) > 1 {
				l := f[name].lifecycle()
				l.locked(func() { l.extras.KubeContext = name })
			}
			_, err := f[name].StartContext(ctx)
			return named(name, err)
		})
	}
	if err := group.Wait(); err != nil {
		return errors.Join(err, f.Stop())
	}
	return nil
}

// separateWebhooks gives each member its own copy of any webhook configuration that members
// share, because envtest changes the configurations in place.
func (f Fleet) separateWebhooks() {
	var mutating []*admissionv1.MutatingWebhookConfiguration
	var validating []*admissionv1.ValidatingWebhookConfiguration
	for _, env := range f {
		mutating, validating = append(mutating, env.WebhookInstallOptions.MutatingWebhooks...), append(validating, env.WebhookInstallOptions.ValidatingWebhooks...)
	}
	for _, env := range f {
		hooks := &env.WebhookInstallOptions
		hooks.MutatingWebhooks, hooks.ValidatingWebhooks = copyShared(hooks.MutatingWebhooks, mutating), copyShared(hooks.ValidatingWebhooks, validating)
	}
}

// copyShared returns a copy of own in which each object that occurs more than once in all
// is replaced by a deep copy.
func copyShared[T interface {
	comparable
	DeepCopy() T
}](own, all []T) []T {
	own = slices.Clone(own)
	for i, object := range own {
		if slices.Contains(all[slices.Index(all, object)+1:], object) {
			own[i] = object.DeepCopy()
		}
	}
	return own
}

// Stop stops every running cluster, and returns their errors joined together.
func (f Fleet) Stop() error {
	errs := make([]error, len(f))
	var group errgroup.Group
	for i, name := range f.names() {
		if f[name] != nil {
			group.Go(func() error {
				errs[i] = named(name, f[name].Stop())
				return nil
			})
		}
	}
	_ = group.Wait() // The errors are in errs.
	return errors.Join(errs...)
}

// KubeConfig returns a single kubeconfig with one context for each cluster, named after its
// key in the Fleet. The current context is the first name in sorted order.
func (f Fleet) KubeConfig() ([]byte, error) {
	if err := f.validate(); err != nil {
		return nil, err
	}
	configs := map[string]*rest.Config{}
	for _, name := range f.names() {
		if f[name].Envtest() == nil {
			return nil, fmt.Errorf("cluster %q has not been started; call Start first", name)
		}
		configs[name] = f[name].Config
	}
	return kube.EncodeConfigs(configs, f.names()[0])
}

func named(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("cluster %q: %w", name, err)
}
