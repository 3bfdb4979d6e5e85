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
	fakeModules(t, "1.24.0")
	t.Setenv("KCM_SOURCES", "conda,build")
	set, err := r.fetcher().fetchMatching(t.Context(), ControllerManager, selectorVersion(t, "1.34.1"))
	if err != nil || set.Version.String() != "1.34.3" {
		t.Errorf("got %s, %v", set.Version, err)
	}
}
