package kcmenv_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// envtestAssets returns a read-only folder as setup-envtest leaves it, with no controller manager.
func envtestAssets(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), `it's "assets" $HOME`)
	kit.Must(t, os.Mkdir(dir, 0o755))
	for _, name := range []string{"etcd", "kube-apiserver", "kubectl"} {
		kit.Must(t, os.Symlink(filepath.Join(kit.Assets(), name), filepath.Join(dir, name)))
	}
	kit.Must(t, os.Chmod(dir, 0o555))
	t.Cleanup(func() { kit.Must(t, os.Chmod(dir, 0o755)) })
	return dir
}

func TestAssetFolderWithoutManagerOrSchedulerCostsOneDownloadOfEach(t *testing.T) {
	mirror, store, assets := kit.NewMirror(t), t.TempDir(), envtestAssets(t)
	mirror.Publish(t, kit.RealVersion(t), kit.RealFiles(t, kit.Manager, kit.Scheduler))
	kit.Setenv(t, append(mirror.Env(), "KCM_BIN_DIR="+store, "KUBEBUILDER_ASSETS=", "KCM_NODES= 1 ")...)

	env := &kcmenv.Environment{BinaryAssetsDirectory: assets, Nodes: 3}
	c := start(t, env)
	c.Cascade("default")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(kit.Pod("default", "web"))))
	c.WantGone(node("node-2"))
	if !strings.HasPrefix(env.ControllerManager.Path, store) || env.ControlPlane.APIServer.Path != filepath.Join(assets, "kube-apiserver") {
		t.Errorf("ran %s and %s, want them from the store and the asset folder", env.ControllerManager.Path, env.ControlPlane.APIServer.Path)
	}

	kit.Must(t, env.ControllerManager.Stop())
	var again kcmenv.ControllerManager
	kit.Must(t, again.Start(t.Context(), env.Config))
	kit.Must(t, again.Stop())

	// A relative path must still serve when the collector restarts.
	t.Chdir(filepath.Dir(again.Path))
	again.Path = "./" + kit.Manager
	kit.Must(t, again.Start(t.Context(), env.Config))
	t.Chdir(t.TempDir())
	c.Add(kit.CRD("Restarting"))
	c.Cascade("default")
	kit.Must(t, again.Stop())
	if got := fmt.Sprint(mirror.Requests(kit.Manager), mirror.Requests(kit.Scheduler), mirror.Requests("")); got != "1 1 4" {
		t.Errorf("got the downloads and requests %s, want one of each binary, and their checksums", got)
	}
}

func TestNothingConfiguredFetchesEverything(t *testing.T) {
	mirror, store := kit.NewMirror(t), t.TempDir()
	// A pre-release would have to be named.
	version, _, _ := strings.Cut(kit.RealVersion(t), "-")
	mirror.PublishIndexed(t, version, kit.Wrappers("etcd", "kube-apiserver", "kubectl", kit.Manager))
	kit.Setenv(t, append(mirror.Env(), "KCM_BIN_DIR="+store, "KUBEBUILDER_ASSETS=")...)
	// Binaries in envtest's legacy folder would rightly be preferred.
	_, err := os.Stat("/usr/local/kubebuilder/bin")
	env := &kcmenv.Environment{DownloadBinaryAssets: err == nil}
	start(t, env).Cascade("default")
	folder := filepath.Join(store, "k8s", version+"-"+runtime.GOOS+"-"+runtime.GOARCH)
	if got := kit.Entries(t, folder); !slices.Equal(got, []string{"etcd", "kube-apiserver", kit.Manager, "kubectl"}) {
		t.Errorf("%s holds %v, want all four binaries", folder, got)
	}
}

func TestBadSettingsFailBeforeAnythingStarts(t *testing.T) {
	missing := filepath.Join(t.TempDir(), "missing")
	tooNew := kit.WriteFile(t, filepath.Join(t.TempDir(), kit.Manager), kit.Script(kit.Manager, "1.99.0"))
	for name, test := range map[string]struct {
		variable string
		env      kcmenv.Environment
		want     []string
	}{
		"typo":           {variable: "KCM_CONTROLLERS=+namespce", want: []string{"KCM_CONTROLLERS", `"namespce"`, `did you mean "namespace"`}},
		"unknown":        {env: kcmenv.Environment{ControllerManager: controllers("deploymnt-controller")}, want: []string{"ControllerManager.Controllers", `did you mean "deployment-controller"`}},
		"boolean":        {variable: "KCM_FAST_NAMESPACE_DELETION=perhaps", want: []string{"KCM_FAST_NAMESPACE_DELETION", "true or false"}},
		"other boolean":  {variable: "KCM_FINISH_POD_DELETION=2", want: []string{"KCM_FINISH_POD_DELETION"}},
		"nodes":          {variable: "KCM_NODES=three", want: []string{"KCM_NODES", `"three"`, "0 to 500"}},
		"many nodes":     {variable: "KCM_NODES=501", env: kcmenv.Environment{Nodes: 3}, want: []string{"KCM_NODES", "501", "0 to 500"}},
		"negative nodes": {env: kcmenv.Environment{Nodes: -1}, want: []string{"Nodes: ", "-1", "0 to 500"}},
		"scheduler":      {variable: "TEST_ASSET_KUBE_SCHEDULER=" + tooNew, env: kcmenv.Environment{Nodes: 1}, want: []string{"TEST_ASSET_KUBE_SCHEDULER", "1.99.0"}},
		"duration":       {variable: "KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT=20", want: []string{"KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT", "60s"}},
		"source":         {variable: "KCM_SOURCES=apt", want: []string{"KCM_SOURCES", `"apt"`}},
		"empty folder":   {variable: "KUBEBUILDER_ASSETS=" + missing, want: []string{"etcd", missing, "KUBEBUILDER_ASSETS"}},
		"missing binary": {variable: "TEST_ASSET_KUBE_CONTROLLER_MANAGER=" + missing, want: []string{missing, kit.Assets(), kit.RealVersion(t)}},
		"skew":           {env: kcmenv.Environment{ControllerManager: kcmenv.ControllerManager{Path: tooNew}}, want: []string{tooNew, "1.99.0", kit.Assets(), kit.RealVersion(t)}},
		"temp folder":    {variable: "TMPDIR=" + missing, want: []string{"TMPDIR"}},
		"nil CRD":        {env: kcmenv.Environment{CRDs: append(testCRDs(), nil)}, want: []string{"is nil"}},
	} {
		t.Run(name, func(t *testing.T) {
			tmp := ownTemp(t)
			if test.variable != "" {
				kit.Setenv(t, test.variable)
			}
			_, err := test.env.Start()
			kit.Must(t, test.env.Stop())
			kit.WantError(t, err, test.want...)
			kit.Must(t, kit.Leftovers(t, tmp))
		})
	}
}

// ownTemp gives the test's environments a temporary folder of their own, with an awkward name.
func ownTemp(t *testing.T) string {
	tmp := awkwardDir(t)
	t.Setenv("TMPDIR", tmp)
	return tmp
}

func awkwardDir(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), `it's "tmp" $x`)
	kit.Must(t, os.Mkdir(dir, 0o755))
	return dir
}

// useNotingAssets has the real binaries run through scripts, which note their arguments in a file.
func useNotingAssets(t *testing.T) (dir, calls string) {
	dir = t.TempDir()
	calls = filepath.Join(dir, "calls")
	for _, name := range []string{"etcd", "kube-apiserver", kit.Manager} {
		// Only a file of a real binary's size has its answers remembered.
		kit.WriteFile(t, filepath.Join(dir, name), fmt.Sprintf("#!/bin/sh\necho \"$*\" >>%q\nexec %q \"$@\"\n%s", calls, filepath.Join(kit.Assets(), name), strings.Repeat("#", 16<<20)))
	}
	t.Setenv("KUBEBUILDER_ASSETS", dir)
	return dir, calls
}

// wantQuestions checks whether the binaries have been asked for their help and versions since the last call.
func wantQuestions(t *testing.T, calls string, asked bool) {
	t.Helper()
	made := kit.ReadFile(t, calls)
	// envtest adds this flag only if etcd's help lists it.
	if kit.WantText(t, made, "--unsafe-no-fsync"); strings.Contains(made, "--help\n") != asked || strings.Contains(made, "--version\n") != asked {
		t.Errorf("want questions: %t; got the calls:\n%s", asked, made)
	}
	kit.WriteFile(t, calls, "")
}
