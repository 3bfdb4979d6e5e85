package binaries

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	condaServer = "kubernetes-server"
	condaClient = "kubernetes-client"
)

var errCondaEtcd = errors.New("its etcd is too old to use, so etcd has to come from release or build")

// condaSubdirs has conda's names for the platforms that conda-forge builds kubernetes-server for.
var condaSubdirs = map[Platform]string{
	{OS: "linux", Arch: "amd64"}:  "linux-64",
	{OS: "darwin", Arch: "arm64"}: "osx-arm64",
}

// condaSource installs conda-forge's packages, and copies the binaries out.
type condaSource struct {
	status Status
	native Platform
	listed []Release
}

func (*condaSource) name() string { return "conda" }

// tool returns the program that installs packages, if it can serve the platform.
func (s *condaSource) tool(platform Platform) (string, error) {
	if _, built := condaSubdirs[s.native]; !built {
		return "", fmt.Errorf("conda-forge has no %s for %s", condaServer, s.native)
	} else if !platform.Matches(s.native) {
		return "", fmt.Errorf("it is used only for this machine's platform, %s", s.native)
	}
	for _, tool := range []string{"micromamba", "mamba", "conda"} {
		if path, err := exec.LookPath(tool); err == nil {
			return path, nil
		}
	}
	return "", errors.New("none of micromamba, mamba and conda is on PATH")
}

// env names the platform, because an Intel conda on Apple silicon would look for Intel packages.
func (s *condaSource) env() []string { return []string{"CONDA_SUBDIR=" + condaSubdirs[s.native]} }

func (s *condaSource) offers(ctx context.Context, platform Platform) ([]Release, error) {
	tool, err := s.tool(platform)
	if err != nil || s.listed != nil {
		return s.listed, err
	}
	output, err := toolOutput(ctx, "", s.env(), tool, "search", "--json", "--override-channels", "-c", "conda-forge", condaServer)
	if err != nil {
		return nil, err
	}
	type packages []struct{ Version string }
	// conda and mamba answer in different shapes.
	var answer struct {
		Conda  packages `json:"kubernetes-server"`
		Result struct{ Pkgs packages }
	}
	if err := json.Unmarshal(output, &answer); err != nil {
		return nil, fmt.Errorf("cannot read the answer of %s search: %w", tool, err)
	}
	for _, pkg := range append(answer.Conda, answer.Result.Pkgs...) {
		if v, ok := parseVersion(pkg.Version); ok {
			s.listed = append(s.listed, Release{Version: v, Platform: s.native})
		}
	}
	return s.listed, nil
}

func (s *condaSource) prebuilt(ctx context.Context, release Release, _ []string) (bool, error) {
	listed, err := s.offers(ctx, release.Platform)
	return slices.Contains(listed, release), err
}

func (s *condaSource) fetch(ctx context.Context, job job, names []string) error {
	tool, err := s.tool(job.release.Platform)
	if err != nil {
		return err
	}
	var noEtcd error
	if slices.Contains(names, Etcd) {
		noEtcd = errCondaEtcd
		names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return name == Etcd })
	}
	if len(names) == 0 {
		return noEtcd
	}
	return errors.Join(noEtcd, s.install(ctx, tool, job, names))
}

func (s *condaSource) install(ctx context.Context, tool string, job job, names []string) error {
	var specs []string
	for _, name := range names {
		pkg := condaServer
		if name == Kubectl {
			pkg = condaClient
		}
		if spec := pkg + "==" + job.release.Version.String(); !slices.Contains(specs, spec) {
			specs = append(specs, spec)
		}
	}
	scratch, err := job.tx.stage()
	if err != nil {
		return err
	}
	prefix := filepath.Join(scratch, "env")
	doing := fmt.Sprintf("installing Kubernetes %s from conda-forge", job.release.Version)
	err = job.run(ctx, s.status, doing, process.Command{
		Path: tool,
		Env:  s.env(),
		Args: append([]string{"create", "--yes", "--quiet", "--prefix", prefix, "--override-channels", "-c", "conda-forge"}, specs...),
	})
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := defaultLimits().copyBinary(filepath.Join(prefix, "bin", name), job.path(name)); err != nil {
			return err
		}
	}
	return os.RemoveAll(scratch)
}
