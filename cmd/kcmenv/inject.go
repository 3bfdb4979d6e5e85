package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/standin"
)

const nothingLaunched = `kcmenv: the command launched no API server through kcmenv, so inject added no controllers. Perhaps:
  - go test used cached results; add -count=1
  - the suite sets DownloadBinaryAssets, which makes envtest ignore inject; turn that off
  - the suite sets the API server's Path, or the command sets TEST_ASSET_KUBE_APISERVER;
    point it at the folder that "kcmenv use --inject" prints
  - the suite uses an existing cluster, runs in a container, or is not passed the TEST_ASSET_ variables
  - the suite has its controllers already, because it imports kcmenv or the command is "kcmenv run";
    the flags of this inject do not reach those, but the KCM_ variables do
`

var errNoStandIns = errors.New("stand-ins need Unix signals and links, which Windows lacks; import the library, or use WSL")

func injectCommand(variables config.Variables) *cobra.Command {
	var options featureFlags
	cmd := &cobra.Command{
		Use:   "inject [flags] -- COMMAND...",
		Short: "Give the controllers to a suite that starts its own envtest",
		Long: `Run a command so that every API server that envtest launches below it gets the
controllers, with no change to the suite. If the command fails, report what they
did. Standard streams, signals and the exit status pass through.`,
		Example: `  kcmenv inject -- make test
  kcmenv inject --nodes 3 -- go test -count=1 ./...`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("give a command to run, as in: kcmenv inject -- make test")
			} else if runtime.GOOS == "windows" {
				return errNoStandIns
			} else if _, err := exec.LookPath(args[0]); err != nil {
				return notStarted(err)
			} else if err := options.check(); err != nil {
				return err
			}
			return inject(cmd, options, variables, args)
		},
	}
	options.register(cmd)
	cmd.Flags().Lookup("k8s-version").Usage = "the Kubernetes `VERSION`, fetched if need be (default: that of KUBEBUILDER_ASSETS, or else the store's)"
	cmd.Flags().SetInterspersed(false)
	return cmd
}

// injectSettings returns the flags, on top of those of any inject that this one runs under.
func injectSettings(cmd *cobra.Command, options featureFlags, variables config.Variables) (standin.Settings, error) {
	settings, err := standin.OuterSettings(variables)
	if err != nil {
		return settings, fmt.Errorf("read the flags of the outer inject: %w", err)
	}
	given := cmd.Flags().Changed
	settings.Controllers = append(settings.Controllers, options.controllers)
	settings.Version = cmp.Or(options.version, settings.Version)
	if given("nodes") {
		settings.Nodes = options.nodes
	}
	if given("fast-namespace-deletion") {
		settings.FastNamespaceDeletion = options.fastNamespaces
	}
	if given("finish-pod-deletion") {
		settings.FinishPodDeletion = options.finishPods
	}
	if options.logsDir != "" {
		// Each package's tests run in its own folder.
		settings.Logs, err = filepath.Abs(options.logsDir)
	}
	return settings, err
}

// childVariables also points KUBEBUILDER_ASSETS at the stand-ins if it is not set, because envtest-js
// would download binaries that it then does not use. Other projects' scripts may choose their version
// with "KUBEBUILDER_ASSETS ?=", so for them it stays unset.
func childVariables(session *standin.Session, variables config.Variables) []string {
	here := func(name string) bool {
		_, err := os.Stat(name)
		return err == nil
	}
	if variables.Getenv("KUBEBUILDER_ASSETS") != "" || (here("go.mod") || here("Makefile")) && !here("package.json") {
		return session.Variables
	}
	return append(session.Variables, "KUBEBUILDER_ASSETS="+session.Folder)
}

func inject(cmd *cobra.Command, options featureFlags, variables config.Variables, args []string) error {
	settings, err := injectSettings(cmd, options, variables)
	if err != nil {
		return err
	}
	stderr := shellWorded{cmd.ErrOrStderr()}
	session, err := standin.NewSession(settings, stderr)
	if err != nil {
		return err
	}
	failure := runChild(cmd, args, childVariables(session, variables)...)
	err = session.End()
	if !session.Launched() {
		fmt.Fprint(stderr, nothingLaunched)
	} else if failure != nil {
		fmt.Fprint(stderr, session.Report())
	}
	return errors.Join(failure, err)
}
