package sweep

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// An object's managed fields say who wrote it. Unlike the audit log, they are never missing a part.

func byAPIServer(writer metav1.ManagedFieldsEntry) bool {
	return writer.Manager == "kube-apiserver" || strings.HasPrefix(writer.Manager, "api-priority-and-fairness")
}

// byController reports whether the writer keeps its fields up to date by itself. The API server
// and the simulated kubelet do so for a status.
func byController(writer metav1.ManagedFieldsEntry) bool {
	switch writer.Manager {
	case "kube-controller-manager", "clusterrole-aggregation-controller", "kube-scheduler":
		return true
	default:
		return writer.Subresource == "status" && (byAPIServer(writer) || writer.Manager == kube.UserAgent)
	}
}

func byControlPlane(writer metav1.ManagedFieldsEntry) bool {
	return byAPIServer(writer) || byController(writer)
}

func byOthers(writer metav1.ManagedFieldsEntry) bool { return !byControlPlane(writer) }

// mainWriters leaves out those that wrote only a subresource, such as the status.
func mainWriters(o kube.Object) []metav1.ManagedFieldsEntry {
	return slices.DeleteFunc(slices.Clone(o.ManagedFields), func(writer metav1.ManagedFieldsEntry) bool { return writer.Subresource != "" })
}

func writtenBy(o kube.Object, by func(metav1.ManagedFieldsEntry) bool) bool {
	return slices.ContainsFunc(mainWriters(o), by)
}

func writtenOnlyBy(o kube.Object, by func(metav1.ManagedFieldsEntry) bool) bool {
	return writtenBy(o, by) && !writtenBy(o, func(writer metav1.ManagedFieldsEntry) bool { return !by(writer) })
}

func isEvent(o kube.Object) bool { return o.Kind.Is("events") || o.Kind.Is("events.events.k8s.io") }

func isSystemNamespace(name string) bool {
	return slices.Contains([]string{metav1.NamespaceDefault, metav1.NamespaceSystem, metav1.NamespacePublic, corev1.NamespaceNodeLease}, name)
}

// isReplaceable reports whether something else decides if an object is to exist, as a Deployment's
// controller does for its pods.
func isReplaceable(o kube.Object) bool {
	switch {
	case metav1.GetControllerOfNoCopy(&o.ObjectMeta) != nil:
		return o.GenerateName != "" || writtenBy(o, byController)
	case o.Kind.Is("persistentvolumes"):
		return metav1.HasAnnotation(o.ObjectMeta, "pv.kubernetes.io/provisioned-by")
	case o.Kind.Is("apiservices.apiregistration.k8s.io"):
		return o.Labels["kube-aggregator.kubernetes.io/automanaged"] == "true"
	case o.Kind.Is("ipaddresses.networking.k8s.io"), o.Kind.Is("leases.coordination.k8s.io"):
		return writtenBy(o, byAPIServer)
	default:
		return false
	}
}

// isAPIServersEndpoint reports whether an object lists the API server's address, whoever wrote it.
func isAPIServersEndpoint(o kube.Object) bool {
	return o.Kind.Is("endpointslices.discovery.k8s.io") && o.Namespace == metav1.NamespaceDefault && o.Labels[discoveryv1.LabelServiceName] == "kubernetes"
}

// isInEveryNamespace reports whether a controller has made an object for a namespace, unasked.
func isInEveryNamespace(o kube.Object) bool {
	if o.Kind.Is("serviceaccounts") && o.Name == kube.DefaultAccount {
		// The controller sets no field, so it is not listed as a writer.
		return !writtenBy(o, func(writer metav1.ManagedFieldsEntry) bool { return !byController(writer) })
	}
	return o.Kind.Is("configmaps") && o.Name == kube.RootCAName && writtenOnlyBy(o, byController)
}

// isBuiltIn reports whether an object is one that every cluster starts with.
func isBuiltIn(o kube.Object) bool {
	if o.Kind.Is("namespaces") {
		return isSystemNamespace(o.Name)
	}
	return (o.Namespace == "" || isSystemNamespace(o.Namespace)) && writtenBy(o, byAPIServer)
}

// hasBuiltInObjects reports whether isBuiltIn is worth asking about a kind's objects.
func hasBuiltInObjects(kind kube.Kind) bool {
	groups := []string{"rbac.authorization.k8s.io", "scheduling.k8s.io", "flowcontrol.apiserver.k8s.io", "apiregistration.k8s.io"}
	return slices.Contains(groups, kind.Group) || slices.ContainsFunc([]string{"namespaces", "services", "endpoints", "configmaps", "servicecidrs.networking.k8s.io"}, kind.Is)
}
