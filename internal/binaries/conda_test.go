//go:build (linux && amd64) || (darwin && arm64)

package binaries

import (
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestEachBinaryComesFromTheFirstSourceThatHasIt(t *testing.T) {
	r, files := newRig(t), kit.Scripts("1.34.3")
	files["etcd"] = []byte(kit.Script("etcd", "the mirror"))
	r.Publish(t, "1.34.3", files)
	calls := fakeConda(t, "1.34.3")
	t.Setenv("KCM_SOURCES", "conda,release")
	set := r.mustUse("latest")
	kit.WantText(t, calls(), "--override-channels -c conda-forge kubernetes-server==1.34.3 kubernetes-client==1.34.3")
	if !strings.Contains(kit.ReadFile(t, set.Path(Etcd)), "the mirror") || r.Requests(kit.Manager) > 0 {
		t.Error("want etcd from the mirror, and the controller manager from conda")
	}

	t.Setenv("KCM_SOURCES", "conda")
	_, err := r.use("1.33.0")
	kit.WantError(t, err, "conda: its etcd is too old", "conda: micromamba exited (exit status 1)", "nothing provides")
}

func TestAnotherPatchFromCondaBeatsABuild(t *testing.T) {
	r := newRig(t)
	fakeConda(t, "1.34.3")
	fakeModules(t, nil)
	t.Setenv("KCM_SOURCES", "conda,build")
	set, err := r.fetcher().fetchMatching(t.Context(), ControllerManager, selectorVersion(t, "1.34.1"))
	if err != nil || set.Version.String() != "1.34.3" {
		t.Errorf("got %s, %v", set.Version, err)
	}
}

func TestCondaServesAppleSiliconButNoOtherMachine(t *testing.T) {
	mac, linux := Platform{OS: "darwin", Arch: "arm64"}, Platform{OS: "linux", Arch: "amd64"}
	for _, test := range []struct {
		native, wanted Platform
		refusal        string
	}{
		{native: mac, wanted: mac},
		{native: linux, wanted: mac, refusal: "only for this machine's platform, linux/amd64"},
		{native: Platform{OS: "darwin", Arch: "amd64"}, wanted: mac, refusal: "has no kubernetes-server for darwin/amd64"},
	} {
		r := newRig(t)
		r.PublishFor(t, "1.34.3", mac.String(), kit.Files{Etcd: []byte(kit.Script(Etcd, "a Mac"))})
		calls := fakeConda(t, "1.34.3")
		t.Setenv("KCM_SOURCES", "conda,release")
		f := r.fetcher()
		f.Platform, f.sources()[0].(*condaSource).native = test.wanted, test.native
		set, err := f.Use(t.Context(), selector(t, "1.34.3"))
		if test.refusal != "" {
			kit.WantError(t, err, test.refusal)
			continue
		}
		kit.Must(t, err)
		kit.WantText(t, calls(), "osx-arm64 create ")
		kit.WantText(t, kit.ReadFile(t, set.Path(ControllerManager)), "v1.34.3")
	}
}

func TestEtcdComesFromAnArchiveOnceCondaHasTheRest(t *testing.T) {
	r := newRig(t, "1.34.1")
	fakeConda(t, "1.34.3")
	t.Setenv("KCM_SOURCES", "release,conda")
	kit.WantText(t, kit.ReadFile(t, r.mustUse("1.34.3").Path(Etcd)), "for 1.34.1")
	if said := r.status.Lines("cannot fetch from conda"); len(said) > 0 {
		t.Errorf("conda did its part, but got %q", said)
	}
}
