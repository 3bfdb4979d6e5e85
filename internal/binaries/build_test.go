package binaries

import (
	"archive/zip"
	"cmp"
	"debug/macho"
	"fmt"
	goversion "go/version"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// fakeModules serves tiny stand-ins for Kubernetes and etcd, with Kubernetes'
// staging layout, as the only Go modules that there are. Kubernetes is at 1.35.2, and at each
// version in neededGo. That map gives the Go which a version of either module needs, if not 1.24.
func fakeModules(t *testing.T, neededGo map[string]string) {
	proxy := t.TempDir()
	listed := map[string]string{}
	publish := func(module, version, goMod string, files map[string]string) {
		files["go.mod"] = fmt.Sprintf("module %s\ngo %s\n%s", module, cmp.Or(neededGo[version], "1.24.0"), goMod)
		listed[module] += version + "\n"
		base := filepath.Join(proxy, module, "@v", version)
		kit.WriteFile(t, filepath.Join(filepath.Dir(base), "list"), listed[module])
		kit.WriteFile(t, base+".info", fmt.Sprintf(`{"Version": %q}`, version))
		kit.WriteFile(t, base+".mod", files["go.mod"])
		var packed strings.Builder
		archive := zip.NewWriter(&packed)
		for name, content := range files {
			file, err := archive.Create(module + "@" + version + "/" + name)
			kit.Must(t, err)
			_, err = file.Write([]byte(content))
			kit.Must(t, err)
		}
		kit.Must(t, archive.Close())
		kit.WriteFile(t, base+".zip", packed.String())
	}
	const command = "package main\nimport \"k8s.io/component-base/version\"\nfunc main() { println(\"Kubernetes\", version.Get()) }"
	for _, version := range append(slices.Collect(maps.Keys(neededGo)), "v1.35.2") {
		if version == etcdVersion {
			continue
		}
		publish("k8s.io/component-base", strings.Replace(version, "v1", "v0", 1), "", map[string]string{
			"version/version.go": "package version\nvar gitVersion = \"v0.0.0\"\nfunc Get() string { return gitVersion }",
		})
		publish(kubernetesModule, version,
			"require k8s.io/component-base v0.0.0\nreplace k8s.io/component-base => ./staging/src/k8s.io/component-base",
			map[string]string{"cmd/kube-apiserver/main.go": command, "cmd/kubectl/main.go": command, "cmd/kube-controller-manager/main.go": command})
	}
	publish(etcdModule, etcdVersion, "", map[string]string{"main.go": "package main\nfunc main() { println(\"etcd Version: 3.6.6\") }"})

	cache := t.TempDir()
	kit.Setenv(t, "GOPROXY=file://"+proxy, "GONOSUMDB=*", "GONOPROXY=none", "GOSUMDB=off", "GOMODCACHE="+cache, "GOTOOLCHAIN=local", "GOFLAGS=-mod=vendor")
	t.Cleanup(func() { kit.Go(t, "clean", "-modcache") })
}

const futureGo = "1.999.0"

func TestBuildStampsTheVersionAndSaysWhyItIsNeeded(t *testing.T) {
	r := newRig(t)
	fakeModules(t, nil)
	t.Setenv("KCM_SOURCES", "release,build")
	r.Break("", status(http.StatusNotFound))
	if set := r.mustUse("1.35"); set.Version.String() != "1.35.2" {
		t.Errorf("got %s", set.Version)
	}
	why, notice, found := strings.Cut(r.status.String(), "kcmenv: compiling Kubernetes 1.35.2")
	if !found || strings.Count(why, "index.yaml") != 1 || strings.Count(notice, "ten minutes") != 1 {
		t.Errorf("want each reason once, and then one notice, in:\n%s", &r.status)
	}
	kit.WantText(t, why, "cannot fetch from release: "+r.IndexURL+": status 404")
	kit.WantText(t, notice, "KCM_SOURCES", "building kube-controller-manager v1.35.2\n")
	for line := range strings.Lines(notice) {
		if len(line) > 80 {
			t.Errorf("this line does not fit a terminal: %s", line)
		}
	}
}

func TestBuildCompilesForAnotherPlatform(t *testing.T) {
	r := newRig(t)
	fakeModules(t, nil)
	t.Setenv("KCM_SOURCES", "build")
	f := r.fetcher()
	f.Platform = Platform{OS: "darwin", Arch: "arm64"}
	set, err := f.Use(t.Context(), selector(t, "1.35"))
	kit.Must(t, err)
	for _, name := range Names() {
		file, err := macho.Open(set.Path(name))
		kit.Must(t, err)
		if file.Close(); file.Cpu != macho.CpuArm64 {
			t.Errorf("%s is for %s", name, file.Cpu)
		}
	}
	kit.WantText(t, kit.ReadFile(t, set.Path(ControllerManager)), "v1.35.2")
}

func TestAGoThatIsTooOldFailsBeforeAnyBuild(t *testing.T) {
	for version, module := range map[string]string{"v1.35.2": kubernetesModule, etcdVersion: etcdModule} {
		// With auto, Go asks the module proxy for a toolchain, which this one does not have.
		for toolchain, advice := range map[string]string{"local": "set GOTOOLCHAIN=auto", "auto": "cannot switch by itself"} {
			r := newRig(t)
			fakeModules(t, map[string]string{version: futureGo})
			kit.Setenv(t, "KCM_SOURCES=build", "GOTOOLCHAIN="+toolchain)
			_, err := r.use("1.35")
			kit.WantError(t, err, "is too old: "+module, futureGo, advice)
			if said := r.status.String(); said != "" {
				t.Errorf("got %q before the error", said)
			}
		}
	}
}

func TestAGoThatCanSwitchIsNotTooOld(t *testing.T) {
	fakeModules(t, map[string]string{"v1.35.2": futureGo})
	toolchain := kit.WriteFile(t, filepath.Join(t.TempDir(), "go"+futureGo), "#!/bin/sh\n")
	kit.Setenv(t, "GOTOOLCHAIN=path", "PATH="+filepath.Dir(toolchain)+string(os.PathListSeparator)+os.Getenv("PATH"))
	_, err := buildableModule(t.Context(), kubernetesModule, "v1.35.2")
	kit.Must(t, err)
}

func TestWithNoVersionNamedOneIsChosenThatThisGoCanBuild(t *testing.T) {
	fakeModules(t, map[string]string{"v1.36.0": futureGo, "v1.35.3": futureGo, "v1.34.0": "1.24.0"})
	for _, sources := range []string{"build", "release,build"} {
		for _, unnamed := range []Selector{NewestIfPossible(), selector(t, "")} {
			r := newRig(t)
			// As for a Mac, the index offers versions whose controller manager has to be built.
			for _, version := range []string{"1.36.0", "1.35.2"} {
				files := kit.Scripts(version)
				delete(files, kit.Manager)
				r.PublishArchive(version, Native().String(), kit.Archive(t, files))
			}
			t.Setenv("KCM_SOURCES", sources)
			if set, err := r.fetcher().Use(t.Context(), unnamed); err != nil || set.Version.String() != "1.35.2" {
				t.Fatalf("from %s got %s, %v", sources, set.Version, err)
			}
			kit.WantText(t, r.status.String(), "using 1.35.2, the newest version that this Go can build", "v1.36.0 needs Go "+futureGo)
			_, err := r.use("latest")
			kit.WantError(t, err, "is too old")
		}
	}
}

func TestAnInstalledVersionIsPreferredToABuildAfterAFailure(t *testing.T) {
	r := newRig(t, "1.34.1")
	r.mustUse("1.34.1")
	fakeModules(t, nil)
	r.Break("", status(http.StatusForbidden))
	for _, test := range []struct{ sources, want string }{{"release,build", "1.34.1"}, {"build", "1.35.2"}} {
		t.Setenv("KCM_SOURCES", test.sources)
		if set, err := r.fetcher().Use(t.Context(), NewestIfPossible()); err != nil || set.Version.String() != test.want {
			t.Errorf("%+v: got %s, %v", test, set.Version, err)
		}
	}
}

func TestEtcdBuildsWithTheOldestSupportedGo(t *testing.T) {
	etcd, err := buildableModule(t.Context(), etcdModule, etcdVersion)
	kit.Must(t, err)
	ours := strings.TrimSpace(kit.Go(t, "list", "-m", "-f", "{{.GoVersion}}", "-modfile=go.mod"))
	if goversion.Compare("go"+etcd.Go, "go"+ours) > 0 {
		t.Errorf("etcd %s needs Go %s, and kcmenv promises %s", etcdVersion, etcd.Go, ours)
	}
}
