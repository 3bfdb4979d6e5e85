package nodes

import (
	"context"
	"fmt"
	"net/netip"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// addresses hands out the IP addresses of pods, nodes and load balancers. They come from
// 198.18.0.0/15 and 2001:2::/48, which are set aside for tests and lead nowhere. Loopback addresses
// would be refused in Endpoints, and a private range could reach real pods when the tests
// themselves run in a cluster.
type addresses struct {
	families               []corev1.IPFamily
	pods, hosts, balancers *pool
}

func newAddresses(families []corev1.IPFamily) *addresses {
	return &addresses{
		families:  families,
		pods:      newPool(netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 18}), 16)),
		hosts:     newPool(netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 19}), 17)),
		balancers: newPool(netip.PrefixFrom(netip.AddrFrom4([4]byte{198, 19, 128}), 17)),
	}
}

// reserveTaken reserves the addresses that are already in use. If the caller supplies etcd's data
// folder, it may hold pods and Services from an earlier run.
func (a *addresses) reserveTaken(ctx context.Context, client *kube.Client) error {
	pods, err := client.CoreV1().Pods("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, pod := range pods.Items {
		a.pods.reserve(string(pod.UID), pod.Status.PodIP)
		a.hosts.reserve(pod.Spec.NodeName, pod.Status.HostIP)
	}
	services, err := client.CoreV1().Services("").List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, service := range services.Items {
		for _, ingress := range service.Status.LoadBalancer.Ingress {
			a.balancers.reserve(string(service.UID), ingress.IP)
		}
	}
	return nil
}

// ofPod returns the addresses to give a pod, or nil if it needs none.
func (a *addresses) ofPod(pod *corev1.Pod) ([]string, error) {
	if pod.Status.PodIP != "" || !kubelet.Live(pod) {
		return nil, nil
	}
	return a.pods.take(string(pod.UID), a.families)
}

// ofNode returns a node's addresses. Of those that the test has given the node, it takes the first
// of each family, and prefers internal ones.
func (a *addresses) ofNode(node *corev1.Node) (ips []string, _ error) {
	taken := map[bool]bool{}
	for _, kind := range []corev1.NodeAddressType{corev1.NodeInternalIP, corev1.NodeExternalIP} {
		for _, address := range node.Status.Addresses {
			if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == kind && !taken[ip.Is4()] {
				taken[ip.Is4()] = true
				ips = append(ips, ip.String())
			}
		}
	}
	if len(ips) > 0 {
		return ips, nil
	}
	return a.hosts.take(node.Name, a.families)
}

// A pool hands out the addresses of a range in rotation, so that none is reused soon.
type pool struct {
	prefix netip.Prefix

	mu      sync.Mutex
	last    netip.Addr
	byOwner map[string]netip.Addr
	taken   map[netip.Addr]bool
}

func newPool(prefix netip.Prefix) *pool {
	return &pool{prefix: prefix, last: prefix.Addr(), byOwner: map[string]netip.Addr{}, taken: map[netip.Addr]bool{}}
}

// take returns an owner's address in each family. The same owner always gets the same ones.
func (p *pool) take(owner string, families []corev1.IPFamily) (ips []string, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.byOwner[owner].IsValid() {
		if len(p.taken) == 1<<(32-p.prefix.Bits())-1 {
			return nil, fmt.Errorf("every address of %s is in use", p.prefix)
		}
		if p.last = p.last.Next(); !p.prefix.Contains(p.last) {
			p.last = p.prefix.Addr().Next()
		}
		if !p.taken[p.last] {
			p.byOwner[owner], p.taken[p.last] = p.last, true
		}
	}
	for _, family := range families {
		ip := p.byOwner[owner]
		if v4 := ip.As4(); family == corev1.IPv6Protocol {
			ip = netip.AddrFrom16([16]byte{0x20, 0x01, 0, 2, 12: v4[0], v4[1], v4[2], v4[3]})
		}
		ips = append(ips, ip.String())
	}
	return ips, nil
}

// reserve marks an IPv4 or IPv6 address as the owner's. It ignores one that is not from this pool.
func (p *pool) reserve(owner, address string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	parsed, _ := netip.ParseAddr(address)
	bytes := parsed.As16()
	if ip := netip.AddrFrom4([4]byte(bytes[12:])); p.prefix.Contains(ip) {
		p.byOwner[owner], p.taken[ip] = ip, true
	}
}

func (p *pool) release(owner string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.taken, p.byOwner[owner])
	delete(p.byOwner, owner)
}
