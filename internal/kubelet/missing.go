package kubelet

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// The kinds of a Reference.
const (
	SecretKind    = "Secret"
	ConfigMapKind = "ConfigMap"
	ClaimKind     = "PersistentVolumeClaim"
)

// A Reference is an object in the pod's namespace that the pod needs.
type Reference struct{ Kind, Name string }

// Found holds the keys of each referenced object that exists. A claim is included
// only once it is bound.
type Found map[Reference]Keys

// Keys are the names of the entries in a Secret or ConfigMap. A ConfigMap's binary entries can be
// used only in a volume.
type Keys struct{ Plain, Binary []string }

// Missing is what a pod lacks, in a kubelet's words.
type Missing struct {
	// Volumes has a message for each volume that cannot be mounted. Any of them
	// holds back the whole pod.
	Volumes []string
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
	missing, lastVolume := Missing{Config: map[string]string{}}, ""
	for _, n := range needsOf(pod) {
		switch lack := n.lack(pod.Namespace, found); {
		case lack == "":
		case n.container != "" && missing.Config[n.container] == "":
			missing.Config[n.container] = lack
		case n.volume != "" && n.volume != lastVolume:
			missing.Volumes, lastVolume = append(missing.Volumes, fmt.Sprintf("MountVolume.SetUp failed for volume %q : %s", n.volume, lack)), n.volume
		}
	}
	return missing
}

func (n need) lack(namespace string, found Found) string {
	keys, exists := found[n.Reference]
	switch {
	case !exists && n.Kind == ClaimKind:
		return fmt.Sprintf("persistentvolumeclaim %q is not found or not bound", n.Name)
	case !exists && n.Kind == SecretKind:
		return fmt.Sprintf("secret %q not found", n.Name)
	case !exists:
		return fmt.Sprintf("configmap %q not found", n.Name)
	case n.key == "" || slices.Contains(keys.Plain, n.key) || n.volume != "" && slices.Contains(keys.Binary, n.key):
		return ""
	case n.container != "":
		return fmt.Sprintf("couldn't find key %s in %s %s/%s", n.key, n.Kind, namespace, n.Name)
	case n.Kind == SecretKind:
		return "references non-existent secret key: " + n.key
	default:
		return "configmap references non-existent config key: " + n.key
	}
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
	var used []string
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		all.addEnvironment(c)
		for _, mount := range c.VolumeMounts {
			used = append(used, mount.Name)
		}
		for _, device := range c.VolumeDevices {
			used = append(used, device.Name)
		}
	}
	for _, volume := range pod.Spec.Volumes {
		// A kubelet does not set up a volume that no container uses.
		if slices.Contains(used, volume.Name) {
			all.addVolume(pod, volume)
		}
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
