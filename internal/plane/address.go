package plane

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"strconv"
	"strings"

	utilnet "k8s.io/apimachinery/pkg/util/net"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/flags"
)

const loopback = "127.0.0.1"

// addresses are where one run listened.
type addresses struct {
	serverPort  int
	etcd        *url.URL
	webhookHost string
	webhookPort int
}

func addressesOf(env envtest.Environment) addresses {
	a := addresses{webhookHost: env.WebhookInstallOptions.LocalServingHost, webhookPort: env.WebhookInstallOptions.LocalServingPort}
	if server := env.ControlPlane.APIServer; server != nil {
		a.serverPort, _ = strconv.Atoi(server.Port) // On failure it is zero, which means any port.
	}
	if etcd := env.ControlPlane.Etcd; etcd != nil {
		a.etcd = etcd.URL
	}
	return a
}

func (p *Plane) watchAddresses(l *ledger) {
	watch(l, &p.server().Address, &p.server().Port)
	watch(l, &p.server().SecurePort)
	watch(l, &p.etcd().URL)
}

// settleAddresses gives envtest both an address and a port for the API server, if the caller gave
// either, in a field or a flag. envtest would discard one without the other.
//
// A port from the previous run is reused if it is free. A caller who assigned that port again
// cannot be told from one who left the field alone, and reusing it does the latter no harm.
func (p *Plane) settleAddresses() error {
	server, given := p.server(), p.serverFlags()
	if last := p.previous.etcd; p.etcd().URL == nil && last != nil && isFree(last.Host) {
		p.etcd().URL = last
	}
	// A flag may hold a template that envtest has not rendered yet. That parses as neither an
	// address nor a port, and is ignored.
	if ip := net.ParseIP(given.Value("bind-address")); ip != nil && !ip.IsUnspecified() && server.Address == "" {
		server.Address = ip.String()
	}
	if port, err := strconv.Atoi(given.Value("secure-port")); err == nil && server.Port == "" {
		server.Port = strconv.Itoa(port)
	}
	address, err := net.ResolveIPAddr("ip", strings.Trim(cmp.Or(server.Address, loopback), "[]"))
	if err == nil && server.Port == "" && server.SecurePort == 0 {
		if last := p.previous.serverPort; last != 0 && isFree(net.JoinHostPort(address.String(), strconv.Itoa(last))) {
			server.SecurePort = last
		} else if server.Address != "" {
			server.SecurePort, err = tryListening(net.JoinHostPort(address.String(), "0"))
		}
	}
	if err != nil {
		return fmt.Errorf("the API server's address: %w; give an IP address of this machine", err)
	} else if server.Port != "" || server.SecurePort != 0 {
		server.Address = address.String()
	}
	p.supply(given.Configured, advertising(given, cmp.Or(server.Address, loopback)))
	return nil
}

func (p *Plane) keepWebhookAddress() {
	hooks, last := &p.env.WebhookInstallOptions, p.previous.webhookPort
	if host := cmp.Or(hooks.LocalServingHost, p.previous.webhookHost); hooks.LocalServingPort == 0 && last != 0 && isFree(net.JoinHostPort(host, strconv.Itoa(last))) {
		hooks.LocalServingHost, hooks.LocalServingPort = host, last
	}
}

func isFree(hostPort string) bool {
	_, err := tryListening(hostPort)
	return err == nil
}

func tryListening(hostPort string) (port int, err error) {
	listener, err := net.Listen("tcp", hostPort)
	if err != nil {
		return 0, err
	}
	return listener.Addr().(*net.TCPAddr).Port, listener.Close()
}

// advertising returns the flags that give the API server an address to advertise. It returns them
// only if the server would otherwise exit, because it finds no such address, or none in the IP
// family of its Service range.
func advertising(given flags.Given, defaultBind string) map[string]string {
	if given.Decided("advertise-address") {
		return nil
	}
	primaryRange, _, _ := strings.Cut(given.Value("service-cluster-ip-range"), ",")
	wantsIPv6, fallback := strings.Contains(primaryRange, ":"), net.ParseIP(loopback)
	if wantsIPv6 {
		fallback = net.IPv6loopback
	}
	usable := func(bind net.IP) net.IP {
		if ip, err := utilnet.ResolveBindAddress(bind); err == nil && (ip.To4() == nil) == wantsIPv6 {
			return ip
		}
		return nil
	}
	bind := net.ParseIP(given.Value("bind-address"))
	if bind == nil {
		bind = net.ParseIP(defaultBind)
	}
	if usable(bind) != nil {
		return nil
	}
	if ip := usable(fallback); ip != nil {
		return map[string]string{"advertise-address": ip.String()}
	}
	added := map[string]string{"advertise-address": fallback.String()}
	// Endpoints cannot hold a loopback address, and newer versions refuse to try.
	if !given.Decided("endpoint-reconciler-type") {
		added["endpoint-reconciler-type"] = "none"
	}
	return added
}
