package kcmenv

import (
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// Environment runs etcd, kube-apiserver and kube-controller-manager for a test.
// The zero value works. It has every field of envtest's Environment, declared
// again because embedding would break keyed literals.
//
// Its methods are safe for concurrent use. It must not be copied once started.
type Environment struct {
	// ControlPlane configures etcd and the API server. A preset Path wins over
	// every variable and folder, unless DownloadBinaryAssets is set.
	ControlPlane ControlPlane

	// Scheme tells which CRDs get a conversion webhook, and the kinds of the typed
	// objects given to WaitForDeletion. It defaults to client-go's scheme.
	Scheme *runtime.Scheme

	// Config is an administrator's config, filled in by Start. With
	// UseExistingCluster it may be preset, and is otherwise loaded as usual.
	Config *rest.Config

	// KubeConfig is Config as a kubeconfig file. Start fills it in if it is empty.
	KubeConfig []byte

	// CRDInstallOptions says which CRDs to install, and how.
	CRDInstallOptions CRDInstallOptions

	// WebhookInstallOptions says which webhooks to install. Start fills in its
	// LocalServing fields, for the webhook server that the test then starts.
	WebhookInstallOptions WebhookInstallOptions

	// ErrorIfCRDPathMissing makes a missing CRD path an error.
	ErrorIfCRDPathMissing bool

	// CRDs are installed along with those of CRDInstallOptions. After Start it
	// holds all that were installed.
	CRDs []*apiextensionsv1.CustomResourceDefinition

	// CRDDirectoryPaths are files or folders of CRDs, read along with
	// CRDInstallOptions.Paths.
	CRDDirectoryPaths []string

	// DownloadBinaryAssets fetches every binary, whatever else names one. They
	// are kept under BinaryAssetsDirectory if that is set, and else in KCM_BIN_DIR.
	DownloadBinaryAssets bool

	// DownloadBinaryAssetsVersion is the version to fetch, such as "1.34". It defaults
	// to ENVTEST_K8S_VERSION, then the newest installed, then the newest on offer.
	DownloadBinaryAssetsVersion string

	// DownloadBinaryAssetsIndexURL is the envtest index. It defaults to
	// KCM_INDEX_URL, and then to DefaultBinaryAssetsIndexURL.
	DownloadBinaryAssetsIndexURL string

	// BinaryAssetsDirectory is a folder of binaries. KUBEBUILDER_ASSETS overrides it.
	// If it lacks kube-controller-manager, a matching one is fetched into KCM_BIN_DIR.
	BinaryAssetsDirectory string

	// UseExistingCluster uses the cluster of Config or of the usual kubeconfig, and
	// fetches and starts nothing. It defaults to USE_EXISTING_CLUSTER. If the kcmenv
	// command runs that cluster for the same user, the environment's methods and kcmtest work
	// as on a cluster of its own, and Stop removes the webhooks that Start installed.
	UseExistingCluster *bool

	// ControlPlaneStartTimeout is how long each process may take to start. It
	// defaults to KUBEBUILDER_CONTROLPLANE_START_TIMEOUT, and then to 20 seconds.
	// The controllers take longer with more CRDs, so their time begins anew with each CRD that is ready.
	ControlPlaneStartTimeout time.Duration

	// ControlPlaneStopTimeout is how long each process may take to stop. It
	// defaults to KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT, and then to 20 seconds.
	ControlPlaneStopTimeout time.Duration

	// AttachControlPlaneOutput copies the processes' output to this one's.
	// KUBEBUILDER_ATTACH_CONTROL_PLANE_OUTPUT=true sets it.
	AttachControlPlaneOutput bool

	// ControllerManager configures kube-controller-manager, which Start runs.
	ControllerManager ControllerManager

	// Nodes is how many simulated nodes Start registers, up to 500. With nodes, the real
	// scheduler and the workload controllers run, and pods become Ready though no container
	// does. Zero means no scheduler and no kubelet. KCM_NODES overrides it. It is
	// ignored on an existing cluster.
	Nodes int

	// FastNamespaceDeletion empties and finalizes a deleted namespace at once, and
	// not after the namespace controller's five seconds. Finalizers still hold.
	// KCM_FAST_NAMESPACE_DELETION overrides it. It is ignored on an existing cluster.
	FastNamespaceDeletion bool

	// FinishPodDeletion completes the deletion of pods that are bound to a node, as
	// a kubelet would. Finalizers still hold. KCM_FINISH_POD_DELETION overrides it.
	// It leaves the pods of simulated nodes alone, and is ignored on an existing cluster.
	FinishPodDeletion bool

	state *lifecycle
}
