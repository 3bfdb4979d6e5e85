package kcmenv

import (
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// Environment runs etcd, kube-apiserver and kube-controller-manager for a test. The zero
// value is ready to use.
//
// It has every field of [envtest.Environment]. The fields are declared again rather than
// embedded, so that existing struct literals still compile.
//
// Its methods are safe for concurrent use. An Environment must not be copied once started.
type Environment struct {
	// ControlPlane configures etcd and the API server. A Path that is set here overrides every
	// environment variable and folder of binaries, unless DownloadBinaryAssets is set.
	ControlPlane ControlPlane

	// Scheme determines which CRDs get a conversion webhook. It is also used to look up the
	// kinds of typed objects passed to methods such as WaitForDeletion. It defaults to
	// client-go's scheme.
	Scheme *runtime.Scheme

	// Config is a client config with administrator rights. Start fills it in. With
	// UseExistingCluster, you may set it beforehand; otherwise it is loaded from the usual
	// kubeconfig.
	Config *rest.Config

	// KubeConfig is Config in the form of a kubeconfig file. Start fills it in if it is empty.
	KubeConfig []byte

	// CRDInstallOptions says which CRDs to install, and how.
	CRDInstallOptions CRDInstallOptions

	// WebhookInstallOptions says which webhooks to install. Start fills in its LocalServing
	// fields, which tell the test how to run its webhook server.
	WebhookInstallOptions WebhookInstallOptions

	// ErrorIfCRDPathMissing makes a missing CRD path an error.
	ErrorIfCRDPathMissing bool

	// CRDs are installed in addition to those in CRDInstallOptions. After Start, the field
	// holds every CRD that was installed.
	CRDs []*apiextensionsv1.CustomResourceDefinition

	// CRDDirectoryPaths lists files or folders of CRDs to install, in addition to
	// CRDInstallOptions.Paths.
	CRDDirectoryPaths []string

	// DownloadBinaryAssets makes Start use downloaded binaries, even if a field or an
	// environment variable names others. They are stored under BinaryAssetsDirectory if
	// that is set, and otherwise in KCM_BIN_DIR.
	DownloadBinaryAssets bool

	// DownloadBinaryAssetsVersion is the Kubernetes version to download, such as "1.34". It
	// defaults to ENVTEST_K8S_VERSION, then to the newest installed version, and then to
	// the newest that can be downloaded.
	DownloadBinaryAssetsVersion string

	// DownloadBinaryAssetsIndexURL is the URL of the index of envtest releases. It defaults
	// to KCM_INDEX_URL, and then to DefaultBinaryAssetsIndexURL.
	DownloadBinaryAssetsIndexURL string

	// BinaryAssetsDirectory is the folder that holds the binaries. KUBEBUILDER_ASSETS overrides it.
	// If the folder has no kube-controller-manager, a matching one is downloaded into KCM_BIN_DIR.
	BinaryAssetsDirectory string

	// UseExistingCluster makes Start connect to the cluster that Config, or else the usual
	// kubeconfig, points to. Nothing is downloaded or started. It defaults to USE_EXISTING_CLUSTER.
	//
	// If the same user runs that cluster with the kcmenv command, the Environment's methods
	// and package kcmtest work as if Start had started it. Start then fails if the cluster lacks
	// the nodes or controllers that are asked for. Stop removes the webhooks that Start installed,
	// and undoes ServiceAccountConfig, SetNodeReady and SetPodState.
	UseExistingCluster *bool

	// ControlPlaneStartTimeout is how long each process may take to start. It defaults to
	// KUBEBUILDER_CONTROLPLANE_START_TIMEOUT, and then to 20 seconds. The controllers start more
	// slowly when there are many CRDs, so their time-out restarts each time a CRD becomes ready.
	ControlPlaneStartTimeout time.Duration

	// ControlPlaneStopTimeout is how long each process may take to stop. It
	// defaults to KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT, and then to 20 seconds.
	ControlPlaneStopTimeout time.Duration

	// AttachControlPlaneOutput copies the processes' output to this process's standard output and
	// standard error. KUBEBUILDER_ATTACH_CONTROL_PLANE_OUTPUT=true also turns it on.
	AttachControlPlaneOutput bool

	// ControllerManager configures kube-controller-manager, which Start runs.
	ControllerManager ControllerManager

	// Nodes is the number of simulated nodes that Start registers, up to 500. With nodes,
	// the real scheduler and the workload controllers run, and pods become Ready although
	// no container runs. The default, zero, means no scheduler and no kubelet. KCM_NODES
	// overrides it. It is ignored on an existing cluster.
	Nodes int

	// FastNamespaceDeletion empties and finalizes a deleted namespace at once, instead of after the
	// namespace controller's five-second delay. Finalizers are still respected. It is off by
	// default, and KCM_FAST_NAMESPACE_DELETION overrides it. It is ignored on an existing cluster.
	FastNamespaceDeletion bool

	// FinishPodDeletion completes the deletion of pods that are bound to a node, as a
	// kubelet would. Finalizers are still respected, and pods on simulated nodes are not
	// affected. It is off by default, and KCM_FINISH_POD_DELETION overrides it. It is
	// ignored on an existing cluster.
	FinishPodDeletion bool

	state *lifecycle
}
