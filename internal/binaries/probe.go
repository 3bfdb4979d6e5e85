package binaries

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"sync"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

// The binaries' names.
const (
	Etcd              = "etcd"
	APIServer         = "kube-apiserver"
	Kubectl           = "kubectl"
	ControllerManager = "kube-controller-manager"
	// Scheduler is needed only with simulated nodes, so a version folder is complete without it.
	Scheduler = "kube-scheduler"
)

// Names returns the four binaries of a complete version folder.
func Names() []string { return append(envtestNames(), ControllerManager) }

func allNames() []string { return append(Names(), Scheduler) }

func envtestNames() []string { return []string{Etcd, APIServer, Kubectl} }

// Native returns the platform that this program runs on.
func Native() Platform { return Platform{OS: runtime.GOOS, Arch: runtime.GOARCH} }

func fileName(name string, platform Platform) string {
	if platform.OS == "windows" {
		return name + ".exe"
	}
	return name
}

var reportedVersion = regexp.MustCompile(`(?:Kubernetes|Version:) +v?(\d+\.\d+\.\d+(?:-(?:alpha|beta|rc)\.\d+)?)`)

// upstreamVersion finds the release in what a binary reports. A vendor's suffix is dropped, but a pre-release's is not.
func upstreamVersion(report string) (Version, bool) {
	match := reportedVersion.FindStringSubmatch(report)
	if match == nil {
		return Version{}, false
	}
	return parseVersion(match[1])
}

// probe asks a binary for its version.
func probe(ctx context.Context, name, path string) (Version, error) {
	args := []string{"--version"}
	if name == Kubectl {
		args = []string{"version", "--client"}
	}
	output, err := Ask(ctx, name, path, args...)
	if err != nil {
		return Version{}, err
	}
	if v, ok := upstreamVersion(output); ok {
		return v, nil
	}
	return Version{}, fmt.Errorf("%s reports no version%s", path, process.Excerpt(output))
}

// ServerVersion asks a kube-apiserver for its version.
func ServerVersion(ctx context.Context, path string) (Version, error) {
	return probe(ctx, APIServer, path)
}

// check returns why dir does not hold a working binary of the release.
// Another platform's binary cannot be run, so it need only be there.
func check(ctx context.Context, dir, name string, release Release) error {
	path := filepath.Join(dir, fileName(name, release.Platform))
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return err
	case !info.Mode().IsRegular() || info.Size() == 0:
		return fmt.Errorf("%s is empty or not a file", path)
	case release.Platform != Native():
		return nil
	}
	v, err := probe(ctx, name, path)
	if err != nil {
		return fmt.Errorf("%s does not run: %w", name, err)
	}
	if name != Etcd && v.Concrete != release.Version.Concrete {
		return fmt.Errorf("%s reports version %s, not %s", name, v, release.Version)
	}
	return nil
}

// holds reports whether dir has all the named binaries in working order.
func holds(ctx context.Context, dir string, names []string, release Release) bool {
	if !hasFiles(dir, names, release.Platform) {
		return false
	}
	errs := make([]error, len(names))
	var wg sync.WaitGroup
	for i, name := range names {
		wg.Add(1)
		go func() {
			defer wg.Done()
			errs[i] = check(ctx, dir, name, release)
		}()
	}
	wg.Wait()
	return errors.Join(errs...) == nil
}

func hasFiles(dir string, names []string, platform Platform) bool {
	for _, name := range names {
		if _, err := os.Stat(filepath.Join(dir, fileName(name, platform))); err != nil {
			return false
		}
	}
	return true
}
