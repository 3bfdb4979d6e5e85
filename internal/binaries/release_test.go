package binaries

import (
	"fmt"
	"net"
	"net/http"
	"testing"
	"time"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestAPatchThatTheIndexLacksIsDownloaded(t *testing.T) {
	r := newRig(t, "1.33.0", "1.34.3", "1.34.1", "1.35.0")
	set := r.mustUse("1.34.3")
	kit.WantText(t, kit.ReadFile(t, set.Path(Etcd)), "for 1.34.1")
	kit.WantText(t, r.status.String(), "no archive of 1.34.3, so etcd comes from that of 1.34.1")
	if got := fmt.Sprint(r.Requests(".tar.gz"), r.Requests(".sha256")); got != "1 3" {
		t.Errorf("got %s requests for archives and checksums, want 1 and 3", got)
	}
}

func TestEveryBinaryOfSuchAPatchIsVerified(t *testing.T) {
	for _, suffix := range []string{APIServer, Kubectl, ControllerManager, ".tar.gz"} {
		r := newRig(t, "1.34.3")
		r.Break(suffix, func(w http.ResponseWriter, _ *http.Request, content []byte, _ int) bool {
			_, _ = w.Write(append(content, '\n'))
			return true
		})
		_, err := r.use("1.34.3")
		kit.WantError(t, err, suffix+": checksum mismatch")
		r.wantNothingStored()
	}
}

func TestAVersionThatDoesNotExistDownloadsNothing(t *testing.T) {
	r := newRig(t, "1.34.1")
	_, err := r.use("1.34.99")
	kit.WantError(t, err, "lists no archive of 1.34.99", "/v1.34.99/bin/"+Native().String()+"/kube-apiserver")
	if got := r.Requests(".tar.gz"); got > 0 {
		t.Errorf("downloaded %d archives", got)
	}
}

func TestNearestArchive(t *testing.T) {
	listed := index{{selectorVersion(t, "1.34.3"), Platform{OS: "plan9", Arch: "arm"}}: {}}
	for _, version := range []string{"1.30.0", "1.30.2", "1.33.0", "1.34.0", "1.34.1", "1.36.0-rc.1", "1.36.0"} {
		listed[Release{selectorVersion(t, version), Native()}] = indexEntry{}
	}
	for wanted, want := range map[string]string{
		"1.34.0": "1.34.0", "1.34.3": "1.34.1", "1.33.13": "1.33.0", "1.30.1": "1.30.2", "1.31.8": "1.30.2",
		"1.36.0-rc.1": "1.36.0-rc.1", "1.36.0-rc.2": "1.36.0", "1.38.2": "1.36.0",
	} {
		if got, found := listed.nearest(Release{selectorVersion(t, wanted), Native()}); !found || got != (Release{selectorVersion(t, want), Native()}) {
			t.Errorf("for %s got %v, want %s", wanted, got, want)
		}
	}
}

func TestTimeoutsAreRetried(t *testing.T) {
	for name, fault := range map[string]kit.Fault{
		"in the body": stall,
		"before the reply": func(_ http.ResponseWriter, r *http.Request, _ []byte, _ int) bool {
			<-r.Context().Done()
			return true
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "1.34.1")
			r.Break(kit.Manager, func(w http.ResponseWriter, request *http.Request, content []byte, n int) bool {
				return n == 1 && fault(w, request, content, n)
			})
			f := r.fetcher()
			f.limits.stall = time.Second
			_, err := f.Use(t.Context(), selector(t, "1.34.1"))
			kit.Must(t, err)
			kit.WantText(t, r.status.String(), "; trying again")
		})
	}
}

func TestASilentHostIsTriedThreeTimesInAll(t *testing.T) {
	r := newRig(t)
	// The kernel completes each connection, and nothing ever answers on it.
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	kit.Must(t, err)
	defer listener.Close()
	host := "https://" + listener.Addr().String()
	kit.Setenv(t, "KCM_INDEX_URL="+host+"/index.yaml", "KCM_RELEASE_URL="+host)
	for want, connect := range map[string]time.Duration{"TLS handshake timeout": 500 * time.Millisecond, "i/o timeout": time.Nanosecond} {
		before, f := len(r.status.Lines("trying again")), r.fetcher()
		f.limits.connect = connect
		_, err = f.Use(t.Context(), selector(t, "1.34.1"))
		kit.WantError(t, err, want)
		if got := len(r.status.Lines("trying again")) - before; got != 2 {
			t.Errorf("after a %s, tried again %d times, want twice for all four files together", want, got)
		}
	}
}

func TestARefusedConnectionIsNotRetried(t *testing.T) {
	r := newRig(t, "1.34.1")
	warm := r.mustUse("1.34.1")
	kit.Setenv(t, kit.Offline(t)...)
	_, err := r.use("latest")
	kit.WantError(t, err, "refused")
	if set, err := r.fetcher().Use(t.Context(), NewestIfPossible()); err != nil || set != warm {
		t.Errorf("got %v, %v; want what is installed", set, err)
	}
	kit.WantText(t, r.status.String(), "refused", "using 1.34.1, which is installed")
	if retries := r.status.Lines("trying again"); len(retries) > 0 {
		t.Errorf("got %q", retries)
	}
}

func TestConnectingOutlastsTwoLostDNSQueries(t *testing.T) {
	const resolverTimeout = 5 * time.Second
	if got := defaultLimits().connect; got <= 2*resolverTimeout {
		t.Errorf("connecting may take only %s", got)
	}
}
