package explain

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const noEndpoint = "it has no ready endpoint"

// judgeEndpoints checks that each port of a Service leads somewhere.
func (c Cluster) judgeEndpoints(ctx context.Context, service *corev1.Service) (verdict, error) {
	if len(service.Spec.Selector) == 0 || service.Spec.Type == corev1.ServiceTypeExternalName {
		return verdict{}, nil
	}
	list, err := c.Client.DiscoveryV1().EndpointSlices(service.Namespace).List(ctx, metav1.ListOptions{LabelSelector: discoveryv1.LabelServiceName + "=" + service.Name})
	if err != nil {
		return verdict{}, err
	}
	ready := slices.DeleteFunc(list.Items, func(slice discoveryv1.EndpointSlice) bool {
		return !slices.ContainsFunc(slice.Endpoints, func(endpoint discoveryv1.Endpoint) bool { return ptr.Deref(endpoint.Conditions.Ready, true) })
	})
	published := func(slice discoveryv1.EndpointSlice, port corev1.ServicePort) bool {
		return slices.ContainsFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool { return ptr.Deref(p.Name, "") == port.Name })
	}
	if lack := unserved(service, ready, published); lack != "" || !c.Nodes || !c.Status(controllers.EndpointSlice).Works() {
		return verdict{lack: lack}, nil
	}
	// The slices are out of date just after a test has changed a pod or the Service.
	pods, err := c.Client.CoreV1().Pods(service.Namespace).List(ctx, metav1.ListOptions{LabelSelector: labels.Set(service.Spec.Selector).String()})
	if err != nil {
		return verdict{}, err
	}
	serving := slices.DeleteFunc(pods.Items, func(pod corev1.Pod) bool {
		return !service.Spec.PublishNotReadyAddresses && !kubelet.Serving(&pod)
	})
	return verdict{lack: unserved(service, serving, hasTarget)}, nil
}

// unserved says which port of a Service none of its ready backends serves, or returns "". Only a port
// whose target is a name can go unserved, since a number needs no declaration.
func unserved[B discoveryv1.EndpointSlice | corev1.Pod](service *corev1.Service, ready []B, serves func(B, corev1.ServicePort) bool) string {
	if len(ready) == 0 {
		return noEndpoint
	}
	for _, port := range service.Spec.Ports {
		if port.TargetPort.Type == intstr.String && !slices.ContainsFunc(ready, func(backend B) bool { return serves(backend, port) }) {
			return fmt.Sprintf("%s for its port %d, because no ready pod has a %s port named %q", noEndpoint, port.Port, port.Protocol, port.TargetPort.StrVal)
		}
	}
	return ""
}

func hasTarget(pod corev1.Pod, port corev1.ServicePort) bool {
	return slices.ContainsFunc(slices.Concat(pod.Spec.Containers, pod.Spec.InitContainers), func(c corev1.Container) bool {
		return slices.ContainsFunc(c.Ports, func(p corev1.ContainerPort) bool {
			return p.Name == port.TargetPort.StrVal && p.Protocol == port.Protocol
		})
	})
}
