package nodes

import (
	"net/netip"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestAPoolNeverGivesOutAnAddressTwice(t *testing.T) {
	p := newPool(netip.MustParsePrefix("198.18.0.0/30"))
	want := func(owner string, ips ...string) {
		t.Helper()
		if got, err := p.take(owner, []corev1.IPFamily{corev1.IPv4Protocol, corev1.IPv6Protocol}[:len(ips)]); err != nil || !slices.Equal(got, ips) {
			t.Errorf("%s got %v, %v; want %v", owner, got, err, ips)
		}
	}
	want("a", "198.18.0.1", "2001:2::c612:1")
	p.reserve("b", "2001:2::c612:2")
	p.reserve("stranger", "not an address")
	want("a", "198.18.0.1")
	want("c", "198.18.0.3")
	p.release("b")
	want("d", "198.18.0.2")
	_, err := p.take("e", nil)
	kit.WantError(t, err, "every address of 198.18.0.0/30 is in use")
}
