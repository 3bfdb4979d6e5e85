package binaries

import (
	"archive/tar"
	"context"
	"crypto/sha512"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestMain(m *testing.M) { kit.Main(m, nil) }

// A rig is an empty store and a mirror.
type rig struct {
	*kit.Mirror
	t      *testing.T
	root   string
	status kit.Buffer
}

func newRig(t *testing.T, versions ...string) *rig {
	r := &rig{Mirror: kit.NewMirror(t), t: t, root: t.TempDir()}
	for _, version := range versions {
		r.Publish(t, version, kit.Scripts(version))
	}
	kit.Setenv(t, append(r.Env(), "KCM_BIN_DIR="+r.root, "KUBEBUILDER_ASSETS=")...)
	return r
}

func (r *rig) fetcher() *Fetcher {
	f, err := NewFetcher(os.Getenv, "")
	kit.Must(r.t, err)
	f.Status, f.limits.backoff.Duration = PlainStatus{Out: &r.status}, time.Millisecond
	return f
}

func selector(t testing.TB, text string) Selector {
	s, err := ParseSelector(text)
	kit.Must(t, err)
	return s
}

func (r *rig) use(version string) (Set, error) {
	return r.fetcher().Use(r.t.Context(), selector(r.t, version))
}

func (r *rig) mustUse(version string) Set {
	r.t.Helper()
	set, err := r.use(version)
	kit.Must(r.t, err)
	if !holds(r.t.Context(), set.Dir, Names(), set.Release) {
		r.t.Fatalf("%s holds %v, want four working binaries", set.Dir, kit.Entries(r.t, set.Dir))
	}
	return set
}

func (r *rig) wantNothingStored() {
	r.t.Helper()
	kit.Must(r.t, filepath.WalkDir(r.root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() && filepath.Ext(path) != ".lock" {
			r.t.Errorf("the store holds %s", path)
		}
		return err
	}))
	if sets := kit.Entries(r.t, filepath.Join(r.root, "k8s")); len(sets) > 0 {
		r.t.Errorf("k8s holds %v", sets)
	}
}

// fakeConda puts a micromamba on PATH that lists some versions and can install the first, and returns
// its calls so far. The real one fills the store in CI, but a user's machine need not have it.
func fakeConda(t *testing.T, versions ...string) func() string {
	dir := t.TempDir()
	for name, content := range kit.Scripts(versions[0]) {
		kit.WriteFile(t, filepath.Join(dir, "env", "bin", name), string(content))
	}
	calls := kit.WriteFile(t, filepath.Join(dir, "calls"), "")
	kit.WriteFile(t, filepath.Join(dir, "micromamba"), fmt.Sprintf(`#!/bin/sh
echo "$CONDA_SUBDIR" "$@" >>'%[1]s/calls'
case "$*" in
search*) echo '{"result": {"pkgs": [{"version": "1.20.1"}, {"version": "%[3]s"}]}}' ;;
*==%[2]s) cp -R '%[1]s/env' "$5" ;;
*) echo "error: nothing provides that"; exit 1 ;;
esac`, dir, versions[0], strings.Join(versions, `"}, {"version": "`)))
	t.Setenv("PATH", dir+string(os.PathListSeparator)+os.Getenv("PATH"))
	return func() string { return kit.ReadFile(t, calls) }
}

func status(code int) kit.Fault {
	return func(w http.ResponseWriter, _ *http.Request, _ []byte, _ int) bool {
		w.WriteHeader(code)
		return true
	}
}

func stall(w http.ResponseWriter, r *http.Request, content []byte, _ int) bool {
	kit.SendHalf(w, content)
	<-r.Context().Done()
	return true
}

func TestPassingFaultsAreRetried(t *testing.T) {
	for name, fault := range map[string]kit.Fault{
		"503": status(http.StatusServiceUnavailable),
		"429": status(http.StatusTooManyRequests),
		"reset": func(w http.ResponseWriter, _ *http.Request, _ []byte, _ int) bool {
			conn, _, _ := http.NewResponseController(w).Hijack()
			_ = conn.(*net.TCPConn).SetLinger(0)
			return conn.Close() == nil
		},
		"broken body": func(w http.ResponseWriter, _ *http.Request, content []byte, _ int) bool {
			kit.SendHalf(w, content)
			return true
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "1.34.1")
			r.Break("", func(w http.ResponseWriter, request *http.Request, content []byte, n int) bool {
				return n <= 2 && fault(w, request, content, n)
			})
			r.mustUse("1.34")
			if got := r.Requests(""); got != 3*4 {
				t.Errorf("got %d requests, want three for each of the index, archive, checksum and binary", got)
			}
		})
	}
}

func TestLastingFaultsInstallNothing(t *testing.T) {
	serve := func(content string) kit.Fault {
		return func(w http.ResponseWriter, _ *http.Request, _ []byte, _ int) bool {
			_, _ = w.Write([]byte(content))
			return true
		}
	}
	endless := func(w http.ResponseWriter, _ *http.Request, _ []byte, _ int) bool {
		for range 64 {
			_, _ = w.Write(make([]byte, 1<<20))
		}
		return true
	}
	announce := func(w http.ResponseWriter, _ *http.Request, _ []byte, _ int) bool {
		w.Header().Set("Content-Length", fmt.Sprint(1<<30+1))
		return true
	}
	for name, test := range map[string]struct {
		suffix   string
		fault    kit.Fault
		requests int
		want     []string
	}{
		"500":            {".tar.gz", status(http.StatusInternalServerError), 5, []string{".tar.gz: status 500", "KCM_INDEX_URL"}},
		"403":            {kit.Manager, status(http.StatusForbidden), 1, []string{"/v1.34.1/bin/", "status 403", "KCM_RELEASE_URL"}},
		"stall":          {kit.Manager, stall, maxTimeouts, []string{"stalled"}},
		"huge file":      {kit.Manager, announce, 1, []string{"larger than the limit of 1 GiB"}},
		"huge index":     {"index.yaml", endless, 1, []string{"larger than the limit of 16 MiB"}},
		"login page":     {"index.yaml", serve("<html>Sign in</html>"), 1, []string{"not an envtest index"}},
		"no checksum":    {".sha256", serve("<html>"), 1, []string{"holds no SHA-256 checksum"}},
		"wrong archive":  {".tar.gz", serve("other"), 1, []string{"checksum mismatch", "SHA-512"}},
		"wrong checksum": {".sha256", serve("abcd"), 1, []string{"checksum mismatch", "nothing was installed"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "1.34.1")
			r.Break(test.suffix, test.fault)
			f := r.fetcher()
			if name == "stall" {
				f.limits.stall = 500 * time.Millisecond
			}
			_, err := f.Use(t.Context(), selector(t, "1.34.1"))
			kit.WantError(t, err, test.want...)
			if got := r.Requests(test.suffix); got != test.requests {
				t.Errorf("got %d requests, want %d", got, test.requests)
			}
			r.wantNothingStored()
		})
	}
}

func TestOnlyAWrongChecksumStopsTheNextSource(t *testing.T) {
	r := newRig(t, "1.34.1")
	calls := fakeConda(t, "1.34.1")
	t.Setenv("KCM_SOURCES", "Release; conda")
	checksum := "/v1.34.1/bin/" + Native().String() + "/" + kit.Manager + ".sha256"
	r.Put(checksum, []byte("abcd  "+kit.Manager+"\n"))
	_, err := r.use("1.34.1")
	if !errors.Is(err, errChecksum) || calls() != "" {
		t.Fatalf("got %v, and conda was called with %q", err, calls())
	}

	f := r.fetcher()
	f.SkipChecksums = true
	_, err = f.Use(t.Context(), selector(t, "1.34.1"))
	kit.Must(t, err)
}

func TestSHA512ServesWhereThereIsNoSHA256(t *testing.T) {
	r := newRig(t, "1.34.1")
	r.Break(".sha256", status(http.StatusNotFound))
	r.Put("/v1.34.1/bin/"+Native().String()+"/"+kit.Manager+".sha512", fmt.Appendf(nil, "%X", sha512.Sum512(kit.Scripts("1.34.1")[kit.Manager])))
	r.mustUse("1.34.1")
}

func TestBinariesThatDoNotWorkAreNotInstalled(t *testing.T) {
	for content, want := range map[string]string{
		"garbage":                         "does not run",
		kit.Script(kit.Manager, "1.33.0"): "reports version 1.33.0, not 1.34.1",
	} {
		r, files := newRig(t), kit.Scripts("1.34.1")
		files[kit.Manager] = []byte(content)
		r.Publish(t, "1.34.1", files)
		_, err := r.use("1.34.1")
		kit.WantError(t, err, want)
		r.wantNothingStored()
	}
}

func TestDamageIsRepairedAndAWarmStoreNeedsNoNetwork(t *testing.T) {
	r := newRig(t, "1.34.1")
	set := r.mustUse("1.34")
	for _, damage := range []func() error{
		func() error { return os.Truncate(set.Path(ControllerManager), 5) },
		func() error { return os.Chmod(set.Path(Kubectl), 0o644) },
		func() error { return os.Remove(set.Path(Etcd)) },
	} {
		kit.Must(t, damage())
		r.mustUse("1.34")
	}
	if got := r.Requests(kit.Manager); got != 2 {
		t.Errorf("the controller manager was downloaded %d times, want once more for its own damage", got)
	}
	before := r.Requests("")
	r.mustUse("1.34")
	r.mustUse("")
	t.Setenv("ENVTEST_INSTALLED_ONLY", "1")
	r.mustUse("latest")
	for _, absent := range []string{"1.33", "1.34.0"} {
		_, err := r.use(absent)
		kit.WantError(t, err, "ENVTEST_INSTALLED_ONLY")
	}
	if got := r.Requests(""); got != before {
		t.Errorf("made %d requests, want none", got-before)
	}
}

func TestOnlyExpectedRegularFilesLeaveAnArchive(t *testing.T) {
	r, files := newRig(t), kit.Scripts("1.34.1")
	r.Publish(t, "1.34.1", kit.Files{kit.Manager: files[kit.Manager]})
	delete(files, kit.Manager)
	extra := []tar.Header{{Name: "../../../../escaped", Size: 1}, {Name: "README", Size: 1}, {Name: "etcd", Typeflag: tar.TypeSymlink, Linkname: "/bin/sh"}}
	r.PublishArchive("1.34.1", Native().String(), kit.Archive(t, files, extra...))
	set := r.mustUse("1.34.1")
	if got := slices.Concat(kit.Entries(t, set.Dir), kit.Entries(t, r.root)); len(got) != 4+2 {
		t.Errorf("the folder and the store hold %v", got)
	}

	delete(files, "etcd")
	r.PublishArchive("1.34.2", Native().String(), kit.Archive(t, files, extra...))
	_, err := r.use("1.34.2")
	kit.WantError(t, err, "holds no regular file named etcd")

	f := r.fetcher()
	f.limits.file = 1 << 20
	_, err = f.Sideload(t.Context(), selector(t, "1.34.3"), strings.NewReader(string(kit.Archive(t, nil, tar.Header{Name: "etcd", Size: 2 << 20}))))
	kit.WantError(t, err, "larger than the limit of 1 MiB")
}

func TestRedirectsProxiesAndCredentials(t *testing.T) {
	r := newRig(t, "1.34.1")
	var seen kit.Buffer
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		user, password, _ := request.BasicAuth()
		fmt.Fprintln(&seen, request.Host, user, password)
		if path, moved := strings.CutPrefix(request.URL.Path, "/moved"); moved {
			http.Redirect(w, request, r.URL+path, http.StatusFound)
		} else {
			http.Redirect(w, request, "http://mirror.invalid/moved"+path, http.StatusFound)
		}
	}))
	defer front.Close()
	// The name resolves nowhere, so only the proxy can answer for it.
	const mirror = "http://token-user:s3cret@mirror.invalid"
	kit.Setenv(t, "HTTP_PROXY="+front.URL, "NO_PROXY=", "no_proxy=", "KCM_INDEX_URL="+mirror+"/index.yaml?key=s3cret", "KCM_RELEASE_URL="+mirror)
	r.mustUse("1.34")
	if all := seen.Lines(); len(all) == 0 || !slices.Equal(all, seen.Lines("mirror.invalid token-user s3cret")) {
		t.Errorf("got the requests %q, want the credentials on each", all)
	}

	r.Break("", status(http.StatusBadGateway))
	_, failed := r.use("1.33.0")
	front.Close()
	_, unreachable := r.use("1.33.0")
	kit.WantError(t, unreachable, "http://mirror.invalid/index.yaml", "refused")
	t.Setenv("KCM_RELEASE_URL", "http://token-user:s3cret%zz@mirror.invalid")
	_, malformed := NewFetcher(os.Getenv, "")
	kit.WantError(t, malformed, "KCM_RELEASE_URL")
	if all := fmt.Sprint(failed, unreachable, malformed, r.status.String()); strings.Contains(all, "s3cret") || strings.Contains(all, "token-user") {
		t.Errorf("credentials are shown in:\n%s", all)
	}
}

func TestCancellation(t *testing.T) {
	r := newRig(t, "1.34.1")
	ctx, cancel := context.WithCancel(t.Context())
	r.Break(".tar.gz", func(w http.ResponseWriter, request *http.Request, content []byte, n int) bool {
		cancel()
		return stall(w, request, content, n)
	})
	if _, err := r.fetcher().Use(ctx, selector(t, "1.34")); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, want the cancellation", err)
	}
	r.wantNothingStored()
}

func TestMemoryDoesNotGrowWithTheFile(t *testing.T) {
	r, files := newRig(t), kit.Scripts("1.34.1")
	for name := range files {
		files[name] = append(append(files[name], "exit\n"...), make([]byte, 16<<20)...)
	}
	r.Publish(t, "1.34.1", files)
	// The answers that other tests have had remembered would be read, and counted too.
	t.Setenv("HOME", t.TempDir())
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	r.mustUse("1.34.1")
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 8<<20 {
		t.Errorf("fetching 64 MiB allocated %d MiB", allocated>>20)
	}
}

func TestLeftoversOfADeadFetchAreSwept(t *testing.T) {
	r := newRig(t, "1.34.1")
	store := StoreAt(r.root)
	live, err := store.begin(t.Context(), Release{Version: selectorVersion(t, "1.32.0"), Platform: Native()}, PlainStatus{Out: &r.status})
	kit.Must(t, err)
	defer live.end()
	for _, minor := range []string{"1.33", "1.34"} {
		kit.WriteFile(t, filepath.Join(store.staging(), fmt.Sprintf("%s-%s-%s_dead", minor, runtime.GOOS, runtime.GOARCH), "etcd"), "half")
	}
	r.mustUse("1.34")
	if got := kit.Entries(t, store.staging()); !slices.Equal(got, []string{filepath.Base(live.guard.Dir())}) {
		t.Errorf("staging holds %v, want only the live fetch", got)
	}
}

func selectorVersion(t testing.TB, text string) Version {
	v, _ := selector(t, text).exact()
	return v
}

func TestEverySourceGivesItsReason(t *testing.T) {
	r := newRig(t, "1.34.1")
	kit.Setenv(t, "KCM_SOURCES=", "PATH="+t.TempDir())
	_, err := r.use("1.35.0")
	kit.WantError(t, err, "release: "+r.IndexURL+" lists no archive of 1.35.0", "\n  conda: ", "build: go is not on PATH", "KCM_SOURCES", "KUBEBUILDER_ASSETS")

	f := r.fetcher()
	f.Platform = Platform{OS: "darwin", Arch: "riscv64"}
	_, err = f.Use(t.Context(), selector(t, "1.34.1"))
	kit.WantError(t, err, "no official kube-controller-manager for darwin/riscv64", r.URL+"/v1.34.1/bin/darwin/riscv64/")
	if strings.Contains(err.Error(), "status 404") {
		t.Errorf("a bare 404 is shown: %v", err)
	}
}

func TestFailureNamesTheMissingBinaryAndItsVariable(t *testing.T) {
	for name, variable := range map[string]string{Etcd: "TEST_ASSET_ETCD", APIServer: "TEST_ASSET_KUBE_APISERVER", ControllerManager: "TEST_ASSET_KUBE_CONTROLLER_MANAGER"} {
		r, files := newRig(t), kit.Scripts("1.34.1")
		delete(files, name)
		r.Publish(t, "1.34.1", files)
		_, err := r.use("1.34.1")
		kit.WantError(t, err, "no source has "+name+" for Kubernetes 1.34.1", "KUBEBUILDER_ASSETS or "+variable)
	}
}
