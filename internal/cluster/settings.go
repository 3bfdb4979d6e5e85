package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
)

// defaultTimeout is envtest's, for starting and for stopping each process.
const defaultTimeout = 20 * time.Second

// Settings are an Environment's fields.
type Settings struct {
	Envtest *envtest.Environment
	// KubeContext is the context of an existing cluster, or "" for the current one.
	KubeContext string
	Manager     ManagerSettings
	// Controllers is where the running controllers are kept.
	Controllers *Controllers

	FastNamespaceDeletion, FinishPodDeletion bool

	existing     bool
	startTimeout time.Duration
	artifacts    string
}

// ManagerSettings are a ControllerManager's fields.
type ManagerSettings struct {
	Controllers []string
	// Path is filled in with the binary that runs.
	Path     *string
	Args     *envtest.Arguments
	Out, Err io.Writer
	// DefaultIndexURL is the public variable, which a suite may have assigned to.
	DefaultIndexURL string
}

// readEnvironment lays the variables over the fields, with envtest's precedence for its own.
func (s *Settings) readEnvironment() error {
	env := s.Envtest
	s.artifacts = os.Getenv("ARTIFACTS")
	s.existing = UsesExisting(env.UseExistingCluster)
	s.startTimeout = env.ControlPlaneStartTimeout
	err := errors.Join(
		overrideBool(&s.FastNamespaceDeletion, "KCM_FAST_NAMESPACE_DELETION"),
		overrideBool(&s.FinishPodDeletion, "KCM_FINISH_POD_DELETION"),
		defaultDuration(&s.startTimeout, "KUBEBUILDER_CONTROLPLANE_START_TIMEOUT"),
	)
	if s.existing || err != nil {
		return err
	}
	env.ControlPlaneStartTimeout = s.startTimeout
	if os.Getenv("KUBEBUILDER_ATTACH_CONTROL_PLANE_OUTPUT") == "true" {
		env.AttachControlPlaneOutput = true
	}
	return defaultDuration(&env.ControlPlaneStopTimeout, "KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT")
}

// UsesExisting settles the UseExistingCluster field as envtest does.
func UsesExisting(field *bool) bool {
	return ptr.Deref(field, strings.EqualFold(os.Getenv("USE_EXISTING_CLUSTER"), "true"))
}

func overrideBool(field *bool, variable string) error {
	text := strings.TrimSpace(os.Getenv(variable))
	if text == "" {
		return nil
	}
	value, err := strconv.ParseBool(strings.ToLower(text))
	if err != nil {
		return fmt.Errorf("%s: %q is not a boolean; set it to true or false", variable, text)
	}
	*field = value
	return nil
}

func defaultDuration(field *time.Duration, variable string) (err error) {
	text := os.Getenv(variable)
	switch {
	case *field != 0:
	case text == "":
		*field = defaultTimeout
	default:
		if *field, err = time.ParseDuration(text); err != nil {
			return fmt.Errorf("%s: %q is not a duration; use a form such as 60s", variable, text)
		}
	}
	return nil
}

func (m ManagerSettings) lists() []controllers.List {
	return []controllers.List{
		{Origin: "ControllerManager.Controllers", Text: strings.Join(m.Controllers, ",")},
		{Origin: "KCM_CONTROLLERS", Text: os.Getenv("KCM_CONTROLLERS")},
		flags.Given{Configured: m.Args}.Controllers(),
	}
}

// selectFor returns the controllers to run with a binary.
func (m ManagerSettings) selectFor(ctx context.Context, binary string) (controllers.Selection, error) {
	if selection, err := controllers.Select(controllers.KnownCatalog(), m.lists()...); err == nil && selection.WithinDefault() {
		return selection, nil
	}
	catalog, err := ReadCatalog(ctx, binary)
	if err != nil {
		return controllers.Selection{}, err
	}
	return controllers.Select(catalog, m.lists()...)
}

// ReadCatalog asks a kube-controller-manager which controllers it has.
func ReadCatalog(ctx context.Context, binary string) (controllers.Catalog, error) {
	help, err := binaries.Output(ctx, binary, "--help")
	if err != nil {
		return controllers.Catalog{}, err
	}
	catalog, err := controllers.ParseCatalog(help)
	if err != nil {
		return controllers.Catalog{}, fmt.Errorf("%s: %w", binary, err)
	}
	return catalog, nil
}

// resolve settles which binaries and controllers run.
func (s Settings) resolve(ctx context.Context) (binaries.Result, controllers.Selection, error) {
	none, err := controllers.Preselect(s.Manager.lists()...)
	if err != nil {
		return binaries.Result{}, controllers.Selection{}, err
	}
	fetcher, err := binaries.NewFetcher(s.Manager.DefaultIndexURL)
	if err != nil {
		return binaries.Result{}, controllers.Selection{}, err
	}
	env := s.Envtest
	if env.ControlPlane.Etcd == nil {
		env.ControlPlane.Etcd = &envtest.Etcd{}
	}
	found, err := fetcher.Resolve(ctx, binaries.Request{
		Paths: map[string]string{
			binaries.Etcd:              env.ControlPlane.Etcd.Path,
			binaries.APIServer:         env.ControlPlane.GetAPIServer().Path,
			binaries.Kubectl:           env.ControlPlane.KubectlPath,
			binaries.ControllerManager: *s.Manager.Path,
		},
		AssetsDirectory: env.BinaryAssetsDirectory,
		Download:        env.DownloadBinaryAssets,
		Version:         env.DownloadBinaryAssetsVersion,
		IndexURL:        env.DownloadBinaryAssetsIndexURL,
		NoManager:       none,
	})
	if err != nil || none {
		found.Manager = found.Server
		return found, controllers.Selection{}, err
	}
	selection, err := s.Manager.selectFor(ctx, found.Paths[binaries.ControllerManager])
	return found, selection, err
}
