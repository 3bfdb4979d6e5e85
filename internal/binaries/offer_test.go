package binaries

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// The patches that envtest's index and conda-forge have, and those that the build source is given.
var (
	indexed    = []string{"1.29.0", "1.31.0", "1.32.0", "1.34.1", "1.35.0"}
	inConda    = []string{"1.31.4", "1.32.3", "1.34.3"}
	buildables = map[string]string{"v1.31.14": "", "v1.32.13": "", "v1.34.4": ""}
)

func TestTheChoiceOnEachPlatform(t *testing.T) {
	fakeModules(t, buildables)
	const (
		linux, linuxArm = "linux/amd64", "linux/arm64"
		apple, intelMac = "darwin/arm64", "darwin/amd64"
		windows         = "windows/amd64"
	)
	for _, test := range []struct {
		name, platform, selector, want string
		sources                        string
		// hosted are the versions whose binaries the release host has, besides the official ones of the index.
		hosted string
		// begun is a version of which setup-envtest has fetched its three binaries.
		begun          string
		noConda, noKCM bool
	}{
		{name: "a download", platform: linux, selector: "1.34", want: "1.34.1"},
		{name: "a download", platform: linuxArm, selector: "", want: "1.35.0"},
		{name: "conda's patch", platform: apple, selector: "1.34", want: "1.34.3"},
		{name: "conda's patch", platform: apple, selector: "1.34.x!", want: "1.34.3"},
		{name: "conda's minor", platform: apple, selector: "", want: "1.34.3"},
		{name: "the newest all the same", platform: apple, selector: "latest", want: "1.35.0"},
		{name: "what was asked for", platform: apple, selector: "1.34.1", want: "1.34.1"},
		{name: "a minor that conda lacks", platform: apple, selector: "1.35", want: "1.35.0"},
		{name: "no conda", platform: apple, selector: "1.34", noConda: true, want: "1.34.1"},
		{name: "an archive is enough", platform: apple, selector: "1.34", noKCM: true, want: "1.34.1"},
		{name: "a build that was wished for", platform: apple, selector: "1.34", sources: "build,conda", want: "1.34.4"},
		{name: "a build", platform: intelMac, selector: "1.34", want: "1.34.1"},
		{name: "a build", platform: windows, selector: "", want: "1.35.0"},
		{name: "a team's mirror", platform: windows, selector: "", hosted: "1.34.1", want: "1.34.1"},
		{name: "no unsupported minor", platform: windows, selector: "", hosted: "1.29.0", want: "1.35.0"},
		{name: "no minor with the bug", platform: windows, selector: "", hosted: "1.32.0", want: "1.35.0"},
		{name: "setup-envtest's and a download", platform: linux, selector: "1.34", begun: "1.34.0", hosted: "1.34.0", want: "1.34.0"},
		{name: "conda's before setup-envtest's", platform: apple, selector: "1.34", begun: "1.34.1", want: "1.34.3"},
		{name: "conda's before setup-envtest's", platform: apple, selector: "1.34.x!", begun: "1.34.9", want: "1.34.3"},
		{name: "setup-envtest's and a build", platform: intelMac, selector: "1.34", begun: "1.34.0", want: "1.34.0"},

		{name: "a fix before setup-envtest's", platform: intelMac, selector: "1.31", begun: "1.31.0", want: "1.31.14"},
		{name: "the last patch", platform: linux, selector: "1.31", hosted: "1.31.8 1.31.14", want: "1.31.14"},
		{name: "the last patch", platform: linuxArm, selector: "<1.33", hosted: "1.32.13", want: "1.32.13"},
		{name: "a mirror's fixed patch", platform: linux, selector: "1.32", hosted: "1.32.3 1.32.4", want: "1.32.4"},
		{name: "a fix from a later source", platform: linux, selector: "1.31", sources: "conda,release", hosted: "1.31.9", want: "1.31.9"},
		{name: "a build for a fix", platform: linux, selector: "1.32", sources: "conda,build", want: "1.32.13"},
		{name: "a build for a fix", platform: apple, selector: "1.31", want: "1.31.14"},
		{name: "a build for a fix", platform: windows, selector: "1.32", want: "1.32.13"},
		{name: "no source has a fix", platform: linux, selector: "1.31", sources: "release,conda", want: "1.31.0"},
		{name: "no source has a fix", platform: apple, selector: "1.31", sources: "release,conda", want: "1.31.4"},
		{name: "no fix matches", platform: linux, selector: "<1.31.5", hosted: "1.31.14", want: "1.31.0"},
		{name: "no controller needs a fix", platform: apple, selector: "1.31", noKCM: true, want: "1.31.0"},
	} {
		t.Run(test.platform+" "+test.selector+" "+test.name, func(t *testing.T) {
			r := newRig(t)
			for _, version := range indexed {
				r.PublishArchive(version, test.platform, nil)
			}
			var platform Platform
			platform.OS, platform.Arch, _ = strings.Cut(test.platform, "/")
			for version := range strings.FieldsSeq(test.hosted) {
				for _, name := range Names() {
					r.Put("/v"+version+"/bin/"+test.platform+"/"+fileName(name, platform)+".sha256", []byte("00"))
				}
			}
			if test.begun != "" {
				folder(t, filepath.Join(r.root, "k8s", test.begun+"-"+platform.OS+"-"+platform.Arch), test.begun, envtestNames()...)
			}
			fakeConda(t, inConda...)
			t.Setenv("KCM_SOURCES", test.sources)
			f := r.fetcher()
			f.Platform = platform
			for _, src := range f.sources() {
				if conda, ok := src.(*condaSource); ok {
					conda.native = platform
					if test.noConda {
						conda.native = Platform{}
					}
				}
			}
			names := Names()
			if test.noKCM {
				names = envtestNames()
			}
			got, err := f.choose(t.Context(), selector(t, test.selector), names)
			if err != nil || got.String() != test.want {
				t.Errorf("got %s, %v; want %s", got, err, test.want)
			}
			if test.name == "a build for a fix" {
				kit.WantText(t, r.status.String(), "choosing "+test.want, "cache bug")
			}
		})
	}
}

func TestAnInstalledPatchWithTheCacheBugGivesWayToAFixedOne(t *testing.T) {
	r := newRig(t, "1.31.0", "1.34.1")
	wantChosen := func(text, want string) {
		t.Helper()
		if got := r.mustUse(text).Version.String(); got != want {
			t.Errorf("%q gave %s, want %s", text, got, want)
		}
	}
	wantChosen("1.31", "1.31.0")
	kit.WantText(t, r.status.String(), "using 1.31.0 for lack of a later patch", "cache bug", "1.31.8")

	r.Publish(t, "1.31.9", kit.Scripts("1.31.9"))
	r.Break(".sha256", status(http.StatusBadGateway))
	wantChosen("1.31", "1.31.0")

	r.Break(".sha256", nil)
	wantChosen("", "1.31.9")
	asked := r.Requests("")
	wantChosen("1.31", "1.31.9")
	if r.Requests("") > asked {
		t.Error("the mirror was asked although a fixed patch is installed")
	}
}
