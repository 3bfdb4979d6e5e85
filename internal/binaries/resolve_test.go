package binaries

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func folder(t *testing.T, dir, version string, names ...string) string {
	for _, name := range names {
		kit.WriteFile(t, filepath.Join(dir, name), kit.Script(name, version))
	}
	return dir
}

func (r *rig) resolve(request Request) Result {
	r.t.Helper()
	result, err := r.fetcher().Resolve(r.t.Context(), request)
	kit.Must(r.t, err)
	return result
}

func TestPrecedenceIsEnvtests(t *testing.T) {
	r := newRig(t, "1.34.1")
	request := Request{Paths: map[string]string{}}
	for _, step := range []func(dir string){
		func(dir string) { request.AssetsDirectory = dir },
		func(dir string) { t.Setenv("KUBEBUILDER_ASSETS", dir) },
		func(dir string) {
			for _, name := range Names() {
				t.Setenv(assetVariable(name), filepath.Join(dir, name))
			}
		},
		func(dir string) {
			for _, name := range Names() {
				request.Paths[name] = filepath.Join(dir, name)
			}
		},
	} {
		dir := folder(t, t.TempDir(), "1.33.0", Names()...)
		step(dir)
		for name, path := range r.resolve(request).Paths {
			if path != filepath.Join(dir, name) {
				t.Errorf("got %s, want it in %s", path, dir)
			}
		}
	}
	if r.Requests("") > 0 {
		t.Error("something was fetched")
	}

	request.Download, request.AssetsDirectory = true, filepath.Join(t.TempDir(), "bin", "k8s")
	want := filepath.Join(request.AssetsDirectory, Release{selectorVersion(t, "1.34.1"), Native()}.folder(), ControllerManager)
	if got := r.resolve(request).Paths[ControllerManager]; got != want || len(kit.Entries(t, request.AssetsDirectory)) != 1 {
		t.Errorf("got %s, want %s and nothing beside its folder", got, want)
	}
}

func TestManagerMatchesTheServer(t *testing.T) {
	for server, want := range map[string]string{"1.34.1": "1.34.1", "1.34.2": "1.34.1", "1.34.4": "1.34.4", "1.34.1-eks-1": "1.34.1"} {
		r := newRig(t, "1.33.9", "1.34.1", "1.34.4", "1.35.0")
		// A folder's own controller manager is passed over if it is too new.
		assets := folder(t, folder(t, t.TempDir(), server, envtestNames()...), "1.35.0", ControllerManager)
		for range 2 {
			if got := r.resolve(Request{AssetsDirectory: assets}).Manager; got.String() != want {
				t.Errorf("for %s got %s, want %s", server, got, want)
			}
		}
		if downloads, sets := r.Requests(kit.Manager), kit.Entries(t, filepath.Join(r.root, "k8s")); downloads != 1 || len(sets) > 0 {
			t.Errorf("got %d downloads and the sets %v, want one and none", downloads, sets)
		}
	}
}

func TestAPreReleaseGetsItsOwnManager(t *testing.T) {
	r := newRig(t, "1.38.0-rc.1", "1.34.1")
	for server, want := range map[string]string{"1.38.0-rc.1": "1.38.0-rc.1", "1.38.0-rc.1.12+abcdef": "1.38.0-rc.1", "1.34.1-eks-abcdef": "1.34.1"} {
		beside := r.resolve(Request{AssetsDirectory: folder(t, t.TempDir(), server, envtestNames()...)})
		_, running, err := r.fetcher().ResolveManager(t.Context(), Request{}, "v"+server, "an address")
		if err != nil || beside.Manager.String() != want || running.String() != want {
			t.Errorf("for %s, got %s and %s, %v", server, beside.Manager, running, err)
		}
	}
}

func TestSkewAndSupport(t *testing.T) {
	r := newRig(t, "1.29.4", "1.35.0")
	for _, test := range []struct{ server, manager, want string }{
		{"1.34.1", "1.33.0", ""},
		{"1.34.1", "1.34.9", ""},
		{"1.34.1", "1.32.0", "is version 1.32.0"},
		{"1.34.1", "1.35.0", "is version 1.35.0"},
		{"1.34.1", "", "no source has kube-controller-manager for Kubernetes 1.34"},
		{"1.29.4", "", "supports 1.30 and later"},
	} {
		request := Request{AssetsDirectory: folder(t, t.TempDir(), test.server, Etcd, APIServer), Paths: map[string]string{}}
		if test.manager != "" {
			request.Paths[ControllerManager] = filepath.Join(folder(t, t.TempDir(), test.manager, ControllerManager), ControllerManager)
		}
		_, err := r.fetcher().Resolve(t.Context(), request)
		if (err == nil) != (test.want == "") || kit.Lacks(fmt.Sprint(err), test.want) != nil {
			t.Errorf("%+v: got %v", test, err)
		}
	}
	_, err := r.fetcher().Resolve(t.Context(), Request{Download: true, Version: "1.29"})
	kit.WantError(t, err, "supports 1.30 and later")
	r.resolve(Request{Download: true, Version: "1.29", NoManager: true})
	if got := r.Requests(kit.Manager); got > 0 {
		t.Errorf("got %d downloads of a controller manager that cannot be used", got)
	}
}

func TestVersionToFetch(t *testing.T) {
	r := newRig(t, "1.33.0", "1.34.1", "1.35.0", "1.36.0-rc.1")
	for _, test := range []struct{ variable, field, want string }{
		{"1.33", "", "1.33.0"},
		{"", "", "1.33.0"},
		{"1.33", "v1.34", "1.34.1"},
		{"", "", "1.34.1"},
		{"latest", "", "1.35.0"},
		{"", "v1.36.0-rc.1", "1.36.0-rc.1"},
		{"", "", "1.35.0"},
	} {
		t.Setenv("ENVTEST_K8S_VERSION", test.variable)
		if got := r.resolve(Request{Download: true, Version: test.field}).Server; got.String() != test.want {
			t.Errorf("%+v: got %s", test, got)
		}
	}
	t.Setenv("ENVTEST_K8S_VERSION", "newest")
	_, err := r.fetcher().Resolve(t.Context(), Request{Download: true})
	kit.WantError(t, err, "ENVTEST_K8S_VERSION", `"newest" is not a version`)
}

func TestSetupEnvtestsStoreIsReusedAndLeftAlone(t *testing.T) {
	r := newRig(t, "1.34.1")
	t.Setenv("HOME", t.TempDir())
	theirs := folder(t, filepath.Join(r.fetcher().alsoShelves[0], Release{selectorVersion(t, "1.34.1"), Native()}.folder()), "1.34.1", envtestNames()...)
	before, err := os.Stat(filepath.Join(theirs, Etcd))
	kit.Must(t, err)
	ours, err := os.Stat(r.mustUse("1.34").Path(Etcd))
	kit.Must(t, err)
	if r.Requests(".tar.gz") > 0 || os.SameFile(before, ours) || !slices.Equal(kit.Entries(t, theirs), []string{Etcd, APIServer, Kubectl}) {
		t.Error("want their three binaries copied, and their folder as it was")
	}
}

// The paths are spelled out because every later release must open this layout.
func TestStoreFormat1Opens(t *testing.T) {
	r, platform := newRig(t), "-"+Native().OS+"-"+Native().Arch
	t.Setenv("ENVTEST_INSTALLED_ONLY", "1")
	set := folder(t, filepath.Join(r.root, "k8s", "1.34.1"+platform), "1.34.1", "etcd", "kube-apiserver", "kubectl", "kube-controller-manager")
	spare := folder(t, filepath.Join(r.root, ".kcmenv", "spare", "1.33.0"+platform), "1.33.0", "kube-controller-manager")
	manager := r.resolve(Request{AssetsDirectory: folder(t, t.TempDir(), "1.33.0", Etcd, APIServer)}).Paths[ControllerManager]
	if got := r.mustUse("").Dir; got != set || filepath.Dir(manager) != spare {
		t.Errorf("got %s and %s, want them in %s and %s", got, manager, set, spare)
	}
}

func TestFoldersThatOthersLeft(t *testing.T) {
	r := newRig(t, "1.31.0", "1.34.1")
	t.Setenv("HOME", t.TempDir())
	leave := func(shelf, version string, names ...string) {
		folder(t, filepath.Join(shelf, Release{selectorVersion(t, version), Native()}.folder()), version, names...)
	}
	leave(r.fetcher().alsoShelves[0], "1.29.0", envtestNames()...)
	if got := r.resolve(Request{Download: true}).Server.String(); got != "1.34.1" {
		t.Errorf("got %s, want an unsupported version passed over", got)
	}

	sets := filepath.Join(r.root, "k8s")
	leave(sets, "1.30.0", Names()...)
	leave(sets, "1.31.0", envtestNames()...)
	if got := r.mustUse("<1.33").Version.String(); got != "1.31.0" {
		t.Errorf("got %s, want the newest completed, as setup-envtest would choose it", got)
	}

	leave(sets, "1.35.0-rc.1", Names()...)
	if removed, err := r.fetcher().Remove(t.Context(), selector(t, "")); err != nil || len(removed) != 4 || len(kit.Entries(t, sets)) > 0 {
		t.Errorf("removed %v, %v; want the pre-release too", removed, err)
	}
}

func TestIncompleteFolderDoesNotSpoilAWarmStore(t *testing.T) {
	for _, shelf := range []string{"k8s", filepath.Join(".kcmenv", "spare")} {
		r := newRig(t, "1.34.1")
		warm := r.mustUse("1.34.1").Dir
		folder(t, filepath.Join(r.root, shelf, Release{selectorVersion(t, "1.34.2"), Native()}.folder()), "1.34.2", envtestNames()...)
		before := r.Requests("")
		if got, server := r.mustUse("1.34").Dir, r.resolve(Request{Version: "1.34", Download: true}).Server; got != warm || server.String() != "1.34.1" {
			t.Errorf("with an incomplete folder in %s, got %s and %s", shelf, got, server)
		}
		installed, err := r.fetcher().Installed(selector(t, ""))
		// One that setup-envtest made is listed, and worth trying to complete.
		if theirs := shelf == "k8s"; err != nil || (len(installed) == 2) != theirs || (r.Requests("") > before) != theirs {
			t.Errorf("with an incomplete folder in %s, listed %v, %v after %d requests", shelf, installed, err, r.Requests("")-before)
		}
		_, err = r.use("1.34.2")
		kit.WantError(t, err, "no source has kube-controller-manager for Kubernetes 1.34.2")
	}
}

func TestLinkedFolderIsLeftAsItWas(t *testing.T) {
	r := newRig(t, "1.34.1")
	theirs, sets := folder(t, t.TempDir(), "1.34.1", envtestNames()...), filepath.Join(r.root, "k8s")
	kit.Must(t, os.Mkdir(sets, 0o755))
	kit.Must(t, os.Symlink(theirs, filepath.Join(sets, Release{selectorVersion(t, "1.34.1"), Native()}.folder())))
	r.mustUse("1.34")
	if got := kit.Entries(t, theirs); !slices.Equal(got, envtestNames()) {
		t.Errorf("the linked folder holds %v", got)
	}
}

func TestTheSchedulerJoinsAStoreThatLacksIt(t *testing.T) {
	r := newRig(t, "1.34.1")
	set := r.mustUse("1.34.1")
	r.Publish(t, "1.34.1", kit.Files{Scheduler: []byte(kit.Script(Scheduler, "1.34.1"))})
	scheduler := func(request Request, offline bool) (string, error) {
		f := r.fetcher()
		f.InstalledOnly = offline
		found, err := f.Resolve(t.Context(), request)
		kit.Must(t, err)
		return f.ResolveScheduler(t.Context(), request, found)
	}
	_, err := scheduler(Request{}, true)
	kit.WantError(t, err, "lacks a working kube-scheduler", "KCM_NODES=1 kcmenv use")
	for _, offline := range []bool{false, true} {
		if path, err := scheduler(Request{}, offline); err != nil || !strings.HasPrefix(path, r.root) || r.Requests(Scheduler) != 1 {
			t.Errorf("got %s, %v and %d downloads, want one into the store", path, err, r.Requests(Scheduler))
		}
	}
	if whole, err := r.fetcher().UseWithScheduler(t.Context(), selector(t, "1.34")); err != nil || whole != set || !holds(t.Context(), set.Dir, allNames(), set.Release) {
		t.Errorf("got %v, %v; want all five in %s", whole, err, set.Dir)
	}

	t.Setenv("TEST_ASSET_KUBE_SCHEDULER", filepath.Join(t.TempDir(), "overridden"))
	request := Request{Download: true, AssetsDirectory: t.TempDir()}
	if path, err := scheduler(request, false); err != nil || !strings.HasPrefix(path, request.AssetsDirectory) {
		t.Errorf("got %s, %v; want it under %s", path, err, request.AssetsDirectory)
	}
}

func TestTheSchedulerIsVerifiedAndCanBeSideloaded(t *testing.T) {
	r, files := newRig(t), kit.Scripts("1.34.1")
	files[Scheduler] = []byte(kit.Script(Scheduler, "1.34.1"))
	r.Publish(t, "1.34.1", files)
	r.Put("/v1.34.1/bin/"+Native().String()+"/kube-scheduler", []byte("tampered"))
	_, err := r.fetcher().UseWithScheduler(t.Context(), selector(t, "1.34.1"))
	kit.WantError(t, err, "checksum mismatch")
	r.wantNothingStored()

	if set, err := r.fetcher().Sideload(t.Context(), selector(t, "1.34.1"), bytes.NewReader(kit.Archive(t, files))); err != nil || !holds(t.Context(), set.Dir, allNames(), set.Release) {
		t.Errorf("got %v, %v; want all five", set, err)
	}
}

func TestLookingForWhatIsInstalledWritesNothing(t *testing.T) {
	r := newRig(t)
	kit.Setenv(t, "HOME="+t.TempDir(), "ENVTEST_INSTALLED_ONLY=1")
	theirs := folder(t, filepath.Join(r.fetcher().alsoShelves[0], Release{selectorVersion(t, "1.34.1"), Native()}.folder()), "1.34.1", envtestNames()...)
	_, err := r.use("1.34.1")
	kit.WantError(t, err, "lacks a working kube-controller-manager for")
	if got := r.fetcher().InstalledManager(t.Context()); got != "" {
		t.Errorf("found %s", got)
	}
	folder(t, theirs, "1.34.1", ControllerManager)
	if got := r.fetcher().InstalledManager(t.Context()); filepath.Dir(got) != theirs {
		t.Errorf("found %q, want the one in %s", got, theirs)
	}
	if got := kit.Entries(t, r.root); len(got) > 0 {
		t.Errorf("the store holds %v", got)
	}
}
