package kubelet

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// The kinds of a Reference.
const (
	SecretKind    = "Secret"
	ConfigMapKind = "ConfigMap"
	ClaimKind     = "PersistentVolumeClaim"
	AccountKind   = "ServiceAccount"
)

// A Reference is an object in the pod's namespace that the pod needs.
type Reference struct{ Kind, Name string }

// Found holds each referenced object that exists. A claim is included only once it is bound.
type Found map[Reference]Content

// Content is what matters about a referenced object.
type Content struct {
	// Keys name the entries of a Secret or ConfigMap. BinaryKeys can be used only in a volume.
	Keys, BinaryKeys []string
	Claim            *corev1.PersistentVolumeClaim
}

// Missing is what a pod lacks, in a kubelet's words.
type Missing struct {
	// Sandbox has a warning for each thing that holds back the whole pod, such as a volume that cannot be mounted.
	Sandbox []Warning
	// Config has a message for each container that cannot be created, by the container's name. It
	// holds back only that container.
	Config map[string]string
}

// A need is one place where a pod refers to an object, and perhaps to a key in it.
type need struct {
	Reference
	key string
	// One of these is set.
	volume, container string
}

// References returns the objects without which a pod cannot start.
func References(pod *corev1.Pod) (references []Reference) {
	for _, n := range needsOf(pod) {
		if !slices.Contains(references, n.Reference) {
			references = append(references, n.Reference)
		}
	}
	return references
}

// FindMissing compares what a pod needs with what exists. Like a kubelet, it reports only the first
// problem of each volume and container.
func FindMissing(pod *corev1.Pod, found Found) Missing {
	missing := Missing{Config: map[string]string{}}
	unmounted := map[string]string{}
	for _, n := range needsOf(pod) {
		if n.container != "" {
			missing.Config[n.container] = cmp.Or(missing.Config[n.container], n.lack(pod, found))
		} else {
			unmounted[n.volume] = cmp.Or(unmounted[n.volume], n.lack(pod, found))
		}
	}
	for _, c := range specsOf(pod) {
		missing.Config[c.Name] = cmp.Or(missing.Config[c.Name], badConfig(pod, c, found))
	}
	for _, volume := range usedVolumes(pod) {
		unmounted[volume.Name] = cmp.Or(unmounted[volume.Name], badDownwardAPI(pod, volume))
	}
	for _, volume := range slices.Sorted(maps.Keys(unmounted)) {
		if lack := unmounted[volume]; lack != "" {
			missing.Sandbox = append(missing.Sandbox, Warning{"FailedMount", fmt.Sprintf("MountVolume.SetUp failed for volume %q : %s", volume, lack)})
		}
	}
	if message := badHostname(pod); message != "" {
		missing.Sandbox = append(missing.Sandbox, Warning{"FailedCreatePodSandBox", message})
	}
	return missing
}

func (n need) lack(pod *corev1.Pod, found Found) string {
	content, exists := found[n.Reference]
	switch {
	case !exists && n.Kind == ClaimKind:
		return fmt.Sprintf("persistentvolumeclaim %q is not found or not bound", n.Name)
	case !exists && n.Kind == AccountKind:
		return fmt.Sprintf("failed to fetch token: serviceaccounts %q not found", n.Name)
	case !exists:
		return fmt.Sprintf("%s %q not found", strings.ToLower(n.Kind), n.Name)
	case content.Claim != nil:
		return wrongMode(pod, n.volume, ptr.Deref(content.Claim.Spec.VolumeMode, corev1.PersistentVolumeFilesystem))
	case n.key == "" || slices.Contains(content.Keys, n.key) || n.volume != "" && slices.Contains(content.BinaryKeys, n.key):
		return ""
	case n.container != "":
		return fmt.Sprintf("couldn't find key %s in %s %s/%s", n.key, n.Kind, pod.Namespace, n.Name)
	case n.Kind == SecretKind:
		return "references non-existent secret key: " + n.key
	default:
		return "configmap references non-existent config key: " + n.key
	}
}

// wrongMode checks that a block device is not mounted, and that a file system is not used as a device.
func wrongMode(pod *corev1.Pod, volume string, mode corev1.PersistentVolumeMode) string {
	for _, c := range specsOf(pod) {
		if mode == corev1.PersistentVolumeBlock && mounts(c, volume) {
			return fmt.Sprintf("volume %s has volumeMode %s, but is specified in volumeMounts", volume, mode)
		}
		if mode != corev1.PersistentVolumeBlock && usesDevice(c, volume) {
			return fmt.Sprintf("volume %s has volumeMode %s, but is specified in volumeDevices", volume, mode)
		}
	}
	return ""
}

func mounts(c corev1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeMounts, func(mount corev1.VolumeMount) bool { return mount.Name == volume })
}

func usesDevice(c corev1.Container, volume string) bool {
	return slices.ContainsFunc(c.VolumeDevices, func(device corev1.VolumeDevice) bool { return device.Name == volume })
}

// usedVolumes leaves out those that no container uses, which a kubelet does not set up.
func usedVolumes(pod *corev1.Pod) []corev1.Volume {
	specs := specsOf(pod)
	return slices.DeleteFunc(slices.Clone(pod.Spec.Volumes), func(volume corev1.Volume) bool {
		return !slices.ContainsFunc(specs, func(c corev1.Container) bool { return mounts(c, volume.Name) || usesDevice(c, volume.Name) })
	})
}

func specsOf(pod *corev1.Pod) []corev1.Container {
	specs := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)
	for _, c := range pod.Spec.EphemeralContainers {
		specs = append(specs, corev1.Container(c.EphemeralContainerCommon))
	}
	return specs
}

type needs []need

// add records that the volume or container in at needs an object and the keys in items, unless the
// reference is optional.
func (ns *needs) add(at need, kind, name string, optional *bool, items ...corev1.KeyToPath) {
	if ptr.Deref(optional, false) {
		return
	}
	at.Reference = Reference{Kind: kind, Name: name}
	*ns = append(*ns, at)
	for _, item := range items {
		at.key = item.Key
		*ns = append(*ns, at)
	}
}

func needsOf(pod *corev1.Pod) (all needs) {
	for _, c := range specsOf(pod) {
		all.addEnvironment(c)
	}
	for _, volume := range usedVolumes(pod) {
		all.addVolume(pod, volume)
	}
	// Admission would refuse a pod whose account is missing, but envtest turns that off. So the pod waits as
	// it does if the account goes before its token is mounted. Every real namespace has the default account.
	if account := pod.Spec.ServiceAccountName; account != "" && account != "default" {
		all.add(need{volume: "kube-api-access"}, AccountKind, account, nil)
	}
	return all
}

func (ns *needs) addEnvironment(c corev1.Container) {
	at := need{container: c.Name}
	for _, from := range c.EnvFrom {
		if ref := from.SecretRef; ref != nil {
			ns.add(at, SecretKind, ref.Name, ref.Optional)
		}
		if ref := from.ConfigMapRef; ref != nil {
			ns.add(at, ConfigMapKind, ref.Name, ref.Optional)
		}
	}
	for _, variable := range c.Env {
		from := ptr.Deref(variable.ValueFrom, corev1.EnvVarSource{})
		if ref := from.SecretKeyRef; ref != nil {
			ns.add(at, SecretKind, ref.Name, ref.Optional, corev1.KeyToPath{Key: ref.Key})
		}
		if ref := from.ConfigMapKeyRef; ref != nil {
			ns.add(at, ConfigMapKind, ref.Name, ref.Optional, corev1.KeyToPath{Key: ref.Key})
		}
	}
}

func (ns *needs) addVolume(pod *corev1.Pod, volume corev1.Volume) {
	at := need{volume: volume.Name}
	switch {
	case volume.Secret != nil:
		ns.add(at, SecretKind, volume.Secret.SecretName, volume.Secret.Optional, volume.Secret.Items...)
	case volume.ConfigMap != nil:
		ns.add(at, ConfigMapKind, volume.ConfigMap.Name, volume.ConfigMap.Optional, volume.ConfigMap.Items...)
	case ClaimOf(pod, volume) != "":
		ns.add(at, ClaimKind, ClaimOf(pod, volume), nil)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			if secret := source.Secret; secret != nil {
				ns.add(at, SecretKind, secret.Name, secret.Optional, secret.Items...)
			}
			if configMap := source.ConfigMap; configMap != nil {
				ns.add(at, ConfigMapKind, configMap.Name, configMap.Optional, configMap.Items...)
			}
		}
	}
}

// ClaimOf returns the name of the claim behind one of a pod's volumes, or "".
func ClaimOf(pod *corev1.Pod, volume corev1.Volume) string {
	switch {
	case volume.PersistentVolumeClaim != nil:
		return volume.PersistentVolumeClaim.ClaimName
	case volume.Ephemeral != nil:
		return pod.Name + "-" + volume.Name
	default:
		return ""
	}
}
