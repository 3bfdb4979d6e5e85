package main

import (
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
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/manifest"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const defaultCluster = "kcmenv"

// clusterFlags are the flags that run and up share.
type clusterFlags struct {
	featureFlags
	names, crds, serverFlags []string
	address, kubeconfig      string
}

func (f *clusterFlags) register(cmd *cobra.Command) {
	f.featureFlags.register(cmd)
	set := cmd.Flags()
	set.StringArrayVar(&f.names, "cluster", nil, "the `NAME` of a cluster and its context; repeat it for more, and the first is current")
	set.StringArrayVar(&f.crds, "crds", nil, "the `PATH` of a file or folder of CRDs for every cluster; repeatable")
	set.StringArrayVar(&f.serverFlags, "apiserver-flag", nil, "a flag for every API server, as `NAME=VALUE`, such as feature-gates=SomeGate=true; NAME+=VALUE adds to envtest's default; repeatable")
	set.StringVar(&f.address, "bind-address", "", "the `IP` that the API servers listen on (default 127.0.0.1)")
	set.StringVar(&f.kubeconfig, "kubeconfig", "", "the `FILE` to write the kubeconfig to (default: a temporary one)")
}

// check refuses bad flags before anything starts.
func (f *clusterFlags) check() error {
	if f.address != "" && net.ParseIP(f.address) == nil {
		return fmt.Errorf("--bind-address: %q is not an IP address; give one such as 127.0.0.2 or ::1", f.address)
	}
	for _, path := range f.crds {
		if crds, err := manifest.CRDs([]string{path}, true); err != nil {
			return fmt.Errorf("--crds: %w", err)
		} else if len(crds) == 0 {
			return fmt.Errorf("--crds %s: found no CustomResourceDefinition there; only .yaml, .yml and .json files are read, and no sub-folders", path)
		}
	}
	if err := f.featureFlags.check(); err != nil {
		return err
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
			FastNamespaceDeletion:       f.fastNamespaces,
			FinishPodDeletion:           f.finishPods,
			// The variable is meant for the suite that attaches to these clusters.
			UseExistingCluster: ptr.To(false),
			ControllerManager:  kcmenv.ControllerManager{Controllers: []string{f.controllers}},
		}
		server := env.ControlPlane.GetAPIServer().Configure()
		if err := flags.SetTyped(server, f.serverFlags); err != nil {
			return nil, fmt.Errorf("--apiserver-flag: %w", err)
		}
		if f.address != "" {
			server.Set("bind-address", f.address)
		}
		fleet[name] = env
	}
	return fleet, nil
}

// clusters is what run and up have started.
type clusters struct {
	fleet      kcmenv.Fleet
	kubeconfig string
	// binDir holds kubectl and nothing else, to go on PATH.
	binDir string
}

// with starts the clusters, calls use, and tears them down.
func (f *clusterFlags) with(cmd *cobra.Command, use func(clusters) error) (err error) {
	stderr := cmd.ErrOrStderr()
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

	fmt.Fprintf(stderr, "kcmenv: starting the cluster %s\n", strings.Join(f.names, " and the cluster "))
	if err := f.start(cmd, fleet, filepath.Join(guard.Dir(), "logs")); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.exportLogs(fleet), fleet.Stop()) }()

	c := clusters{fleet: fleet, kubeconfig: filepath.Join(guard.Dir(), "kubeconfig"), binDir: filepath.Join(guard.Dir(), "bin")}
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
func (f *clusterFlags) start(cmd *cobra.Command, fleet kcmenv.Fleet, scratch string) error {
	extras := config.Extras{Verb: cmd.Name()}
	if f.logsDir != "" {
		if err := os.Mkdir(scratch, 0o700); err != nil {
			return err
		}
		extras.Artifacts = scratch
	}
	for name, env := range fleet {
		var out io.Writer = shellWorded{cmd.ErrOrStderr()}
		if len(fleet) > 1 {
			out = named{name: name, out: out}
		}
		// Under run, the deletion log would drown the command's own output.
		extras.Logger = logging.Lines(out, cmd.Name() == "up")
		access.SetExtras(env, extras)
	}
	err := fleet.Start(cmd.Context())
	if err != nil && f.logsDir != "" {
		return errors.Join(err, os.CopyFS(f.logsDir, os.DirFS(scratch)))
	}
	return err
}

// named puts a cluster's name into each of its messages.
type named struct {
	name string
	out  io.Writer
}

func (w named) Write(message []byte) (int, error) {
	_, err := fmt.Fprintf(w.out, "kcmenv: %s: %s", w.name, strings.TrimPrefix(string(message), "kcmenv: "))
	return len(message), err
}

func linkKubectl(dir, kubectl string) error {
	path, err := exec.LookPath(kubectl)
	if err != nil {
		return err
	}
	if path, err = filepath.Abs(path); err != nil {
		return err
	}
	name := binaries.Set{Release: binaries.Release{Platform: binaries.Native()}, Dir: dir}.Path(binaries.Kubectl)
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
