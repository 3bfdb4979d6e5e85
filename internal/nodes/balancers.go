package nodes

import (
	"context"
	"net/netip"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// syncService gives a LoadBalancer Service an address, unless it has one or belongs to another
// load-balancer implementation.
func (s *simulator) syncService(ctx context.Context, service *corev1.Service) error {
	asked, _ := netip.ParseAddr(service.Spec.LoadBalancerIP) // Most Services ask for none.
	given := service.Status.LoadBalancer.Ingress
	if service.Spec.Type != corev1.ServiceTypeLoadBalancer || service.Spec.LoadBalancerClass != nil || service.DeletionTimestamp != nil ||
		len(given) > 0 && (!asked.IsValid() || given[0].IP == asked.String()) {
		return nil
	}
	ips, err := s.addresses.balancers.take(string(service.UID), service.Spec.IPFamilies)
	if err != nil {
		return err
	}
	if asked.IsValid() {
		ips = []string{asked.String()}
	}
	service = service.DeepCopy()
	service.Status.LoadBalancer.Ingress = nil
	for _, ip := range ips {
		service.Status.LoadBalancer.Ingress = append(service.Status.LoadBalancer.Ingress, corev1.LoadBalancerIngress{IP: ip})
	}
	_, err = s.client.CoreV1().Services(service.Namespace).UpdateStatus(ctx, service, metav1.UpdateOptions{})
	return err
}
