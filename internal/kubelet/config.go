package kubelet

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

const (
	longestHostname = 63
	longestFQDN     = 64
	clusterDomain   = "cluster.local"
)

// badHostname returns a kubelet's message if the kernel cannot take a pod's host name, or "".
func badHostname(pod *corev1.Pod) string {
	name := cmp.Or(pod.Spec.Hostname, pod.Name)
	name = strings.TrimRight(name[:min(len(name), longestHostname)], "-.")
	fqdn := strings.Join([]string{name, pod.Spec.Subdomain, pod.Namespace, "svc", clusterDomain}, ".")
	if !ptr.Deref(pod.Spec.SetHostnameAsFQDN, false) || pod.Spec.Subdomain == "" || pod.Spec.HostNetwork || len(fqdn) <= longestFQDN {
		return ""
	}
	return fmt.Sprintf("Failed to create pod sandbox: failed to construct FQDN from pod hostname and cluster domain, "+
		"FQDN %s is too long (%d characters is the max, %d characters requested)", fqdn, longestFQDN, len(fqdn))
}

// badConfig returns a kubelet's message for what is wrong in a container's own spec, or "".
func badConfig(pod *corev1.Pod, c corev1.Container, found Found) string {
	for _, variable := range c.Env {
		if unknown := unknownContainer(pod, ptr.Deref(variable.ValueFrom, corev1.EnvVarSource{}).ResourceFieldRef); unknown != "" {
			return unknown
		}
	}
	return cmp.Or(badSubPath(c, found), rootConflict(pod, c))
}

// rootConflict is the only check of a container's user that needs no image.
func rootConflict(pod *corev1.Pod, c corev1.Container) string {
	shared, own := ptr.Deref(pod.Spec.SecurityContext, corev1.PodSecurityContext{}), ptr.Deref(c.SecurityContext, corev1.SecurityContext{})
	if ptr.Deref(cmp.Or(own.RunAsNonRoot, shared.RunAsNonRoot), false) && ptr.Deref(cmp.Or(own.RunAsUser, shared.RunAsUser), 1) == 0 {
		return fmt.Sprintf("container's runAsUser breaks non-root policy (pod: %q, container: %s)", podID(pod), c.Name)
	}
	return ""
}

// unknownContainer checks a reference of the downward API, which may be nil.
func unknownContainer(pod *corev1.Pod, field *corev1.ResourceFieldSelector) string {
	if field == nil || field.ContainerName == "" || slices.ContainsFunc(specsOf(pod), func(c corev1.Container) bool { return c.Name == field.ContainerName }) {
		return ""
	}
	return fmt.Sprintf("container %s not found", field.ContainerName)
}

// badDownwardAPI checks the files of a volume that come from the downward API.
func badDownwardAPI(pod *corev1.Pod, volume corev1.Volume) (message string) {
	files := ptr.Deref(volume.DownwardAPI, corev1.DownwardAPIVolumeSource{}).Items
	for _, source := range ptr.Deref(volume.Projected, corev1.ProjectedVolumeSource{}).Sources {
		files = slices.Concat(files, ptr.Deref(source.DownwardAPI, corev1.DownwardAPIProjection{}).Items)
	}
	for _, file := range files {
		message = cmp.Or(message, unknownContainer(pod, file.ResourceFieldRef))
	}
	return message
}

// A doubled dollar sign escapes a variable.
var variableUse = regexp.MustCompile(`\$\$|\$\(([^)]+)\)`)

func badSubPath(c corev1.Container, found Found) string {
	for _, mount := range c.VolumeMounts {
		var unset []string
		for _, use := range variableUse.FindAllStringSubmatch(mount.SubPathExpr, -1) {
			if use[1] != "" && !maySet(c, use[1], found) {
				unset = append(unset, use[1])
			}
		}
		if slices.Sort(unset); len(unset) > 0 {
			return "missing value for " + strings.Join(slices.Compact(unset), ", ")
		}
	}
	return ""
}

// maySet reports whether a container may have a value for a variable. An optional source is not looked up, so it may.
func maySet(c corev1.Container, name string, found Found) bool {
	for _, variable := range slices.Backward(c.Env) {
		if variable.Name == name {
			return variable.Value != "" || variable.ValueFrom != nil
		}
	}
	return slices.ContainsFunc(c.EnvFrom, func(from corev1.EnvFromSource) bool {
		source := Reference{SecretKind, ptr.Deref(from.SecretRef, corev1.SecretEnvSource{}).Name}
		if from.ConfigMapRef != nil {
			source = Reference{ConfigMapKind, from.ConfigMapRef.Name}
		}
		content, known := found[source]
		key, prefixed := strings.CutPrefix(name, from.Prefix)
		return prefixed && (!known || slices.Contains(content.Keys, key))
	})
}
