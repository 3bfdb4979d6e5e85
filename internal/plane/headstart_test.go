package plane

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestUntilHealthy(t *testing.T) {
	errWork := errors.New("a bad CRD")
	for name, test := range map[string]struct {
		status   int
		timeout  time.Duration
		want     string
		fellOver bool
	}{
		"the work's error is given once the server is healthy": {status: http.StatusOK, timeout: time.Minute, want: errWork.Error()},
		"a server that only answers is given up on":            {status: http.StatusForbidden, timeout: time.Millisecond, want: "not healthy after 1ms", fellOver: true},
	} {
		t.Run(name, func(t *testing.T) {
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(test.status) }))
			defer server.Close()
			health, err := url.Parse(server.URL)
			kit.Must(t, err)
			p := New(envtest.Environment{ControlPlaneStartTimeout: test.timeout}, nil)
			p.headStart = &headStart{client: server.Client()}
			p.headStart.health.Store(health)

			var logged kit.Buffer
			kit.WantError(t, p.UntilHealthy(t.Context(), logged.Logger(), func(context.Context) error { return errWork }), test.want)
			if next := New(p.Fields(), p); p.FellOver() != test.fellOver || next.cautious != test.fellOver {
				t.Errorf("fell over: %t, and the next is cautious: %t", p.FellOver(), next.cautious)
			}
		})
	}
}
