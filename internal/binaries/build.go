package binaries

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	kubernetesModule = "k8s.io/kubernetes"
	etcdModule       = "go.etcd.io/etcd/server/v3"
	// etcdVersion serves every supported Kubernetes. It must build with the Go that go.mod names,
	// which later patches do not.
	etcdVersion = "v3.6.6"
)

// buildSource compiles binaries from their Go modules, for any platform.
type buildSource struct{ status Status }

func (buildSource) name() string { return "build" }

func (buildSource) offers(ctx context.Context, platform Platform) ([]Release, error) {
	output, err := goQuery(ctx, "list", "-m", "-versions", kubernetesModule)
	if err != nil {
		return nil, err
	}
	if platform.IsWildcard() {
		platform = Native()
	}
	var releases []Release
	for _, word := range strings.Fields(string(output)) {
		if v, ok := parseVersion(word); ok {
			releases = append(releases, Release{Version: v, Platform: platform})
		}
	}
	return releases, nil
}

func (buildSource) prebuilt(context.Context, Release, []string) (bool, error) { return false, nil }

// newestBuildable returns the first of the versions, which come newest first, that this Go can build.
func newestBuildable(ctx context.Context, versions []Version) (Version, bool) {
	for _, v := range versions {
		if supported(v) != nil {
			break
		}
		if _, err := buildableModule(ctx, kubernetesModule, "v"+v.String()); !errors.As(err, &oldGoError{}) {
			return v, err == nil
		}
	}
	return Version{}, false
}

func (s buildSource) fetch(ctx context.Context, job job, names []string) (err error) {
	// Every module is checked first, so that a wrong version or an old Go fails before any long build.
	var etcd, kubernetes *throwaway
	for _, name := range names {
		if name == Etcd {
			etcd, err = newThrowaway(ctx, etcdModule, etcdVersion)
		} else if kubernetes == nil {
			kubernetes, err = newKubernetesThrowaway(ctx, job.release.Version)
		}
		if err != nil {
			return err
		}
	}
	s.status.Say(buildNotice(job.release, kubernetes != nil))
	for _, name := range names {
		module, pkg := kubernetes, kubernetesModule+"/cmd/"+name
		if name == Etcd {
			module, pkg = etcd, etcdModule
		}
		if err := s.build(ctx, job, name, pkg, module); err != nil {
			return err
		}
	}
	return nil
}

// buildNotice warns of the wait, in lines that fit a terminal.
func buildNotice(release Release, withKubernetes bool) string {
	if !withKubernetes {
		return fmt.Sprintf("compiling etcd for %s, which takes a minute or two", release.Platform)
	}
	return fmt.Sprintf(`compiling Kubernetes %s for %s from source.
  This can take over ten minutes, but the result is kept for later runs.
  To avoid it, remove build from KCM_SOURCES, and name a mirror in
  KCM_RELEASE_URL or store your own binaries with "kcmenv sideload".`, release.Version, release.Platform)
}

func (s buildSource) build(ctx context.Context, job job, name, pkg string, module *throwaway) error {
	tool, err := goTool()
	if err != nil {
		return err
	}
	dir, err := job.tx.stage()
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, "go.mod"), []byte(module.goMod), 0o644); err != nil {
		return err
	}
	doing := fmt.Sprintf("building %s %s", name, module.required.version)
	built := filepath.Join(dir, "built")
	err = job.run(ctx, s.status, doing, process.Command{
		Path: tool,
		// -trimpath lets builds in different staging folders share Go's cache.
		Args: []string{"build", "-trimpath", "-buildvcs=false", "-ldflags", "-s -w" + module.stamps, "-o", built, pkg},
		Dir:  dir,
		Env:  append(goEnv(), "GOOS="+job.release.Platform.OS, "GOARCH="+job.release.Platform.Arch, "GOTMPDIR="+dir),
	})
	if err != nil {
		return fmt.Errorf("%s: %w", doing, err)
	}
	return os.Rename(built, job.path(name))
}

// A throwaway is a temporary module that requires Kubernetes or etcd, and builds its commands.
// "go install" refuses both, because their go.mod files have replace directives.
type throwaway struct {
	required goModule
	goMod    string
	// stamps are linker flags that set the version which the binary reports.
	stamps string
}

func newThrowaway(ctx context.Context, path, version string) (*throwaway, error) {
	module, err := buildableModule(ctx, path, version)
	if err != nil {
		return nil, err
	}
	return &throwaway{required: module, goMod: fmt.Sprintf("%s\nrequire %s %s\n", emptyGoMod(module.Go), path, version)}, nil
}

// newKubernetesThrowaway points each module that Kubernetes keeps in its own
// tree at the copy that is published for that release.
func newKubernetesThrowaway(ctx context.Context, v Version) (*throwaway, error) {
	module, err := newThrowaway(ctx, kubernetesModule, "v"+v.String())
	if err != nil {
		return nil, err
	}
	published := v
	published.Major = 0
	for _, replace := range module.required.Replace {
		if strings.HasPrefix(replace.New.Path, "./staging/") {
			module.goMod += fmt.Sprintf("replace %s => %[1]s v%s\n", replace.Old.Path, published)
		}
	}
	for _, pkg := range []string{"k8s.io/component-base/version", "k8s.io/client-go/pkg/version"} {
		module.stamps += fmt.Sprintf(" -X %[1]s.gitVersion=v%[2]s -X %[1]s.gitMajor=%[3]d -X %[1]s.gitMinor=%[4]d", pkg, v, v.Major, v.Minor)
	}
	return module, nil
}
