package flags

import (
	"math"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

// newest stands for a minor version that is later than any known one.
const newest = math.MaxUint16

// Minor returns the minor version that a binary of the given version behaves as.
func (f ServerFacts) Minor(binaryVersion string) uint {
	for _, emulated := range f.EmulatedVersion {
		binaryVersion = strings.TrimPrefix(emulated, "kube=")
	}
	v, err := version.ParseGeneric(binaryVersion)
	if err != nil {
		return newest
	}
	return v.Minor()
}

// enabled reports whether a feature gate is on, given the minor version from which it is so by default.
func (f ServerFacts) enabled(gate string, since uint, binaryVersion string) bool {
	enabled := f.Minor(binaryVersion) >= since
	for setting := range strings.SplitSeq(strings.Join(f.FeatureGates, ","), ",") {
		if name, value, _ := strings.Cut(setting, "="); strings.TrimPrefix(strings.TrimSpace(name), "kube:") == gate {
			enabled, _ = strconv.ParseBool(strings.TrimSpace(value))
		}
	}
	return enabled
}

// PodsFirst reports whether the namespace controller of the given version deletes nothing else
// while a pod remains. That depends on a feature gate of kube-controller-manager, so its own flags
// override the API server's.
func PodsFirst(managerVersion string, server ServerFacts, manager *envtest.Arguments) bool {
	server.EmulatedVersion = manager.Get("emulated-version").Get(server.EmulatedVersion)
	server.FeatureGates = manager.Get("feature-gates").Get(server.FeatureGates)
	return server.enabled("OrderedNamespaceDeletion", 33, managerVersion)
}

// nodeFeatures has what a kubelet declares if the gate of the same name is on, and from when that is the default.
var nodeFeatures = map[string]uint{
	"ExtendWebSocketsToKubelet":                    36,
	"InPlacePodLevelResourcesVerticalScaling":      36,
	"InPlacePodVerticalScalingInitContainers":      36,
	"RestartAllContainersOnContainerExits":         36,
	"DRAOptionalNodeOperations":                    38,
	"InPlacePodVerticalScalingMemoryBackedVolumes": 38,
	"CgroupNamespacesSupport":                      newest,
	"CgroupOptions":                                newest,
	"DRANodeAllocatableResources":                  newest,
	"DynamicContainers":                            newest,
	"DynamicNodeLocalEphemeralVolumes":             newest,
	"NetworkIsolatedPods":                          newest,
	"PerPodPIDLimit":                               newest,
	"PodCertificateMLDSA":                          newest,
	"SecurityProfileOCI":                           newest,
	"UserNamespacesHostNetworkSupport":             newest,
	"VolumeBindMountOptions":                       newest,
}

// NodeFeatures returns, sorted, what a kubelet with the API server's version and gates declares.
func (f ServerFacts) NodeFeatures(serverVersion string) []string {
	if !f.enabled("NodeDeclaredFeatures", 36, serverVersion) {
		return nil
	}
	var declared []string
	for name, since := range nodeFeatures {
		if !f.enabled(name, since, serverVersion) {
			continue
		}
		// Kubernetes 1.38 renamed this feature, but not its gate. Emulating an older version does not undo that.
		if name == "DRANodeAllocatableResources" && (ServerFacts{}).Minor(serverVersion) >= 38 {
			name = "DRAExtraNodeAllocatableResources"
		}
		declared = append(declared, name)
	}
	slices.Sort(declared)
	return declared
}
