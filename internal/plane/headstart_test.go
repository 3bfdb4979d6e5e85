package plane

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestUntilHealthy(t *testing.T) {
	invalid := apierrors.NewBadRequest("a bad CRD")
	for name, test := range map[string]struct {
		status   int
		timeout  time.Duration
		work     error
		want     string
		fellOver bool
	}{
		"a bad CRD is not tried again":     {status: http.StatusOK, timeout: time.Minute, work: invalid, want: "a bad CRD"},
		"work that ran out of time is":     {status: http.StatusOK, timeout: time.Minute, work: context.DeadlineExceeded, want: "deadline", fellOver: true},
		"so is a server that only answers": {status: http.StatusForbidden, timeout: time.Millisecond, want: "not healthy after 1ms", fellOver: true},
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
			kit.WantError(t, p.UntilHealthy(t.Context(), logged.Logger(), func(context.Context) error { return test.work }), test.want)
			if next := New(p.Fields(), p); p.FellOver() != test.fellOver || next.cautious != test.fellOver {
				t.Errorf("fell over: %t, and the next is cautious: %t", p.FellOver(), next.cautious)
			}
		})
	}
}
