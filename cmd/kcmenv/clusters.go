package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/manifest"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const (
	defaultCluster = "kcmenv"
	nodesUsage     = "the `NUMBER` of simulated nodes in each cluster, on which pods become Ready; KCM_NODES overrides it"
)

// clusterFlags are the flags that run and up share.
type clusterFlags struct {
	names, crds                                        []string
	controllers, version, address, kubeconfig, logsDir string
	nodes                                              int
}

func (f *clusterFlags) register(cmd *cobra.Command) {
	set := cmd.Flags()
	set.StringArrayVar(&f.names, "cluster", nil, "the `NAME` of a cluster and its context; repeat it for more, and the first is current")
	set.StringArrayVar(&f.crds, "crds", nil, "the `PATH` of a file or folder of CRDs for every cluster; repeatable")
	set.StringVar(&f.controllers, "controllers", "", controllersUsage)
	set.IntVar(&f.nodes, "nodes", 0, nodesUsage)
	set.StringVar(&f.version, "k8s-version", "", "the Kubernetes `VERSION`, fetched if need be (default: as the library finds it)")
	set.StringVar(&f.address, "bind-address", "", "the `IP` that the API servers listen on (default 127.0.0.1)")
	set.StringVar(&f.kubeconfig, "kubeconfig", "", "the `FILE` to write the kubeconfig to (default: a temporary one)")
	set.StringVar(&f.logsDir, "logs", "", "a `DIR` to export each cluster's logs to at the end")
	_ = cmd.MarkFlagDirname("logs")
}

// check refuses bad flags before anything starts.
func (f *clusterFlags) check() error {
	if f.address != "" && net.ParseIP(f.address) == nil {
		return fmt.Errorf("--bind-address: %q is not an IP address; give one such as 127.0.0.2 or ::1", f.address)
	}
	if _, err := binaries.ParseSelector(f.version); err != nil {
		return fmt.Errorf("--k8s-version: %w", err)
	}
	if _, err := (config.Variables{}).NodeCount("--nodes", f.nodes); err != nil {
		return err
	}
	if _, err := controllers.Preselect(f.nodes > 0, controllers.List{Origin: "--controllers", Text: f.controllers}); err != nil {
		return err
	}
	for _, path := range f.crds {
		if crds, err := manifest.CRDs([]string{path}, true); err != nil {
			return fmt.Errorf("--crds: %w", err)
		} else if len(crds) == 0 {
			return fmt.Errorf("--crds %s: found no CustomResourceDefinition there; only .yaml, .yml and .json files are read, and no sub-folders", path)
		}
	}
	if f.logsDir != "" {
		if err := os.MkdirAll(f.logsDir, 0o755); err != nil {
			return fmt.Errorf("--logs: %w", err)
		}
	}
	return checkKubeconfigPath(f.kubeconfig)
}

func (f *clusterFlags) fleet() (kcmenv.Fleet, error) {
	fleet := kcmenv.Fleet{}
	for _, name := range f.names {
		if fleet[name] != nil {
			return nil, fmt.Errorf("--cluster %s is given twice", name)
		}
		env := &kcmenv.Environment{
			CRDDirectoryPaths:           f.crds,
			ErrorIfCRDPathMissing:       true,
			DownloadBinaryAssets:        f.version != "",
			DownloadBinaryAssetsVersion: f.version,
			Nodes:                       f.nodes,
			// The variable is meant for the suite that attaches to these clusters.
			UseExistingCluster: ptr.To(false),
			ControllerManager:  kcmenv.ControllerManager{Controllers: []string{f.controllers}},
		}
		if f.address != "" {
			env.ControlPlane.GetAPIServer().Configure().Set("bind-address", f.address)
		}
		fleet[name] = env
	}
	return fleet, nil
}

// clusters is what run and up have started.
type clusters struct {
	kubeconfig string
	// binDir holds kubectl and nothing else, to go on PATH.
	binDir string
}

// with starts the clusters, calls use, and tears them down.
func (f *clusterFlags) with(ctx context.Context, stderr io.Writer, use func(clusters) error) (err error) {
	if len(f.names) == 0 {
		f.names = []string{defaultCluster}
	}
	fleet, err := f.fleet()
	if err := errors.Join(err, f.check()); err != nil {
		return err
	}
	guard, err := process.NewGuard("", "kcmenv-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, guard.Close()) }()

	fmt.Fprintf(stderr, "kcmenv: starting %s\n", strings.Join(f.names, ", "))
	if err := f.start(ctx, fleet, filepath.Join(guard.Dir(), "logs")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.exportLogs(fleet), fleet.Stop()) }()

	c := clusters{kubeconfig: filepath.Join(guard.Dir(), "kubeconfig"), binDir: filepath.Join(guard.Dir(), "bin")}
	if f.kubeconfig != "" {
		if c.kubeconfig, err = filepath.Abs(f.kubeconfig); err != nil {
			return err
		}
	}
	remove, err := writeKubeconfig(c.kubeconfig, fleet, f.names[0])
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, remove()) }()
	if err := linkKubectl(c.binDir, fleet[f.names[0]].ControlPlane.KubectlPath); err != nil {
		fmt.Fprintf(stderr, "kcmenv: no matching kubectl goes on PATH: %v\n", err)
	}
	return use(c)
}

// start saves the logs of a failed start, which are exported to scratch before they
// are gone. ARTIFACTS overrides that folder, which then stays empty.
func (f *clusterFlags) start(ctx context.Context, fleet kcmenv.Fleet, scratch string) error {
	if f.logsDir == "" {
		return fleet.Start(ctx)
	}
	if err := os.Mkdir(scratch, 0o700); err != nil {
		return err
	}
	for _, env := range fleet {
		access.SetExtras(env, config.Extras{Artifacts: scratch})
	}
	if err := fleet.Start(ctx); err != nil {
		return errors.Join(err, os.CopyFS(f.logsDir, os.DirFS(scratch)))
	}
	return nil
}

func linkKubectl(dir, kubectl string) error {
	path, err := exec.LookPath(kubectl)
	if err != nil {
		return err
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	name := binaries.Set{Release: binaries.Release{Platform: binaries.Host()}, Dir: dir}.Path(binaries.Kubectl)
	return errors.Join(os.Mkdir(dir, 0o700), os.Symlink(path, name))
}

func (f *clusterFlags) exportLogs(fleet kcmenv.Fleet) error {
	if f.logsDir == "" {
		return nil
	}
	var errs []error
	for name, env := range fleet {
		errs = append(errs, env.ExportLogs(filepath.Join(f.logsDir, name)))
	}
	return errors.Join(errs...)
}
