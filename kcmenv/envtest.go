package kcmenv

import (
	admissionv1 "k8s.io/api/admissionregistration/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/manifest"
)

type (
	// APIServer is [envtest.APIServer].
	APIServer = envtest.APIServer
	// Arg is [envtest.Arg].
	Arg = envtest.Arg
	// Arguments is [envtest.Arguments].
	Arguments = envtest.Arguments
	// AuthenticatedUser is [envtest.AuthenticatedUser].
	AuthenticatedUser = envtest.AuthenticatedUser
	// Authn is [envtest.Authn].
	Authn = envtest.Authn
	// CRDInstallOptions is [envtest.CRDInstallOptions].
	CRDInstallOptions = envtest.CRDInstallOptions
	// ControlPlane is [envtest.ControlPlane].
	ControlPlane = envtest.ControlPlane
	// Etcd is [envtest.Etcd].
	Etcd = envtest.Etcd
	// ListenAddr is [envtest.ListenAddr].
	ListenAddr = envtest.ListenAddr
	// SecureServing is [envtest.SecureServing].
	SecureServing = envtest.SecureServing
	// User is [envtest.User].
	User = envtest.User
	// WebhookInstallOptions is [envtest.WebhookInstallOptions].
	WebhookInstallOptions = envtest.WebhookInstallOptions
)

const (
	// StartTimeout is [envtest.StartTimeout].
	StartTimeout = envtest.StartTimeout
	// StopTimeout is [envtest.StopTimeout].
	StopTimeout = envtest.StopTimeout
)

var (
	// DefaultBinaryAssetsIndexURL is the index that is used when neither
	// DownloadBinaryAssetsIndexURL nor KCM_INDEX_URL is set.
	DefaultBinaryAssetsIndexURL = envtest.DefaultBinaryAssetsIndexURL

	// DefaultKubeAPIServerFlags is [envtest.DefaultKubeAPIServerFlags].
	//
	// Deprecated: use APIServer.Configure.
	DefaultKubeAPIServerFlags = envtest.DefaultKubeAPIServerFlags //nolint:staticcheck // Suites still use it.

	// EmptyArguments is [envtest.EmptyArguments].
	EmptyArguments = envtest.EmptyArguments
)

// CreateCRDs calls [envtest.CreateCRDs].
func CreateCRDs(config *rest.Config, crds []*apiextensionsv1.CustomResourceDefinition) error {
	return envtest.CreateCRDs(config, crds)
}

// InstallCRDs is like [envtest.InstallCRDs], but reads the files with [ReadCRDFiles].
func InstallCRDs(config *rest.Config, options CRDInstallOptions) ([]*apiextensionsv1.CustomResourceDefinition, error) {
	if err := ReadCRDFiles(&options); err != nil {
		return nil, err
	}
	options.Paths = nil
	return envtest.InstallCRDs(config, options)
}

// ReadCRDFiles adds the CRDs in options.Paths to options.CRDs, as [envtest.ReadCRDFiles]
// does. In the cases where envtest would read only part of a file, ReadCRDFiles either
// reads all of it or returns an error that names the file.
func ReadCRDFiles(options *CRDInstallOptions) error {
	crds, err := manifest.CRDs(options.Paths, options.ErrorIfPathMissing)
	options.CRDs = append(options.CRDs, crds...)
	return err
}

// SetupEnvtestDefaultBinaryAssetsDirectory calls [envtest.SetupEnvtestDefaultBinaryAssetsDirectory].
func SetupEnvtestDefaultBinaryAssetsDirectory() (string, error) {
	return envtest.SetupEnvtestDefaultBinaryAssetsDirectory()
}

// UninstallCRDs is like [envtest.UninstallCRDs], but reads the files with [ReadCRDFiles].
func UninstallCRDs(config *rest.Config, options CRDInstallOptions) error {
	if err := ReadCRDFiles(&options); err != nil {
		return err
	}
	options.Paths = nil
	return envtest.UninstallCRDs(config, options)
}

// WaitForCRDs calls [envtest.WaitForCRDs].
func WaitForCRDs(config *rest.Config, crds []*apiextensionsv1.CustomResourceDefinition, options CRDInstallOptions) error {
	return envtest.WaitForCRDs(config, crds, options)
}

// WaitForWebhooks calls [envtest.WaitForWebhooks].
func WaitForWebhooks(config *rest.Config, mutating []*admissionv1.MutatingWebhookConfiguration,
	validating []*admissionv1.ValidatingWebhookConfiguration, options WebhookInstallOptions,
) error {
	return envtest.WaitForWebhooks(config, mutating, validating, options)
}
