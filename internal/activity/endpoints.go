package activity

import (
	"context"
	"errors"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const sliceResource = "endpointslices.discovery.k8s.io"

// findEndpoints adds the EndpointSlice controller's back-off. That controller gives up for a second,
// without a request, if its cache lacks its own last write. Waiting that out after every change
// would be slow, so it is done only for a Service whose slices do not match its pods.
func (l *look) findEndpoints(ctx context.Context) error {
	causes := []string{"pods", "services", sliceResource}
	if !l.Status(controllers.EndpointSlice).Runs() || !l.requests.everWritten(sliceResource) || !l.changedLately(causes...) {
		return nil
	}
	services, servicesErr := covered[*corev1.Service](ctx, l, "services", l.Client.CoreV1().Services(""))
	pods, podsErr := covered[*corev1.Pod](ctx, l, "pods", l.Client.CoreV1().Pods(""))
	published, publishedErr := covered[*discoveryv1.EndpointSlice](ctx, l, sliceResource, l.Client.DiscoveryV1().EndpointSlices(""))
	for _, service := range services {
		selects := len(service.Spec.Selector) > 0 && service.Spec.Type != corev1.ServiceTypeExternalName
		if selects && !publishes(published, service, pods) {
			l.addAfterChange("the endpoints of "+named("Service", service)+" are about to change", slowBackOff, service.Namespace, causes...)
		}
	}
	return errors.Join(servicesErr, podsErr, publishedErr)
}

type endpoint struct{ serving, terminating bool }

// publishes reports whether a Service has slices, and they have its ports and the state of its pods.
func publishes(all []*discoveryv1.EndpointSlice, service *corev1.Service, pods []*corev1.Pod) bool {
	wanted := map[types.UID]endpoint{}
	selector := labels.SelectorFromValidatedSet(service.Spec.Selector)
	for _, pod := range pods {
		if pod.Namespace == service.Namespace && selector.Matches(labels.Set(pod.Labels)) && pod.Status.PodIP != "" && !kubelet.Finished(pod) {
			ready := kubelet.Condition(pod.Status, corev1.PodReady).Status == corev1.ConditionTrue
			wanted[pod.UID] = endpoint{serving: ready, terminating: pod.DeletionTimestamp != nil}
		}
	}
	found, hasSlice := map[types.UID]endpoint{}, false
	for _, slice := range all {
		if slice.Namespace != service.Namespace || slice.Labels[discoveryv1.LabelServiceName] != service.Name {
			continue
		}
		hasSlice = true
		if len(slice.Endpoints) > 0 && !slices.EqualFunc(slice.Ports, service.Spec.Ports, samePort) {
			return false
		}
		for _, e := range slice.Endpoints {
			found[ptr.Deref(e.TargetRef, corev1.ObjectReference{}).UID] = endpoint{
				serving: ptr.Deref(e.Conditions.Serving, true), terminating: ptr.Deref(e.Conditions.Terminating, false),
			}
		}
	}
	return hasSlice && maps.Equal(found, wanted)
}

func samePort(published discoveryv1.EndpointPort, port corev1.ServicePort) bool {
	byName := port.TargetPort.StrVal != ""
	return ptr.Deref(published.Name, "") == port.Name && (byName || ptr.Deref(published.Port, 0) == port.TargetPort.IntVal)
}
