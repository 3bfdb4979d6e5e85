package main

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/standin"
)

const nothingLaunched = `kcmenv: the command launched no API server through kcmenv, so inject added no controllers. Perhaps:
  - go test used cached results; add -count=1
  - the suite sets DownloadBinaryAssets, which makes envtest ignore inject; turn that off
  - the suite sets the API server's Path, or the command sets TEST_ASSET_KUBE_APISERVER;
    point it at the folder that "kcmenv use --inject" prints
  - the suite uses an existing cluster, runs in a container, or is not passed the TEST_ASSET_ variables
  - the suite has its controllers already, because it imports kcmenv or the command runs kcmenv again;
    the flags of this inject do not reach those, but the KCM_ variables do
`

var errNoStandIns = errors.New("stand-ins need Unix signals and links, which Windows lacks; import the library, or use WSL")

func injectCommand() *cobra.Command {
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
			return inject(cmd, options, args)
		},
	}
	options.register(cmd)
	cmd.Flags().Lookup("k8s-version").Usage = "the Kubernetes `VERSION`, fetched if need be (default: that of KUBEBUILDER_ASSETS, or else the store's)"
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func inject(cmd *cobra.Command, options featureFlags, args []string) (err error) {
	settings := standin.Settings{
		Controllers: options.controllers, Version: options.version, Nodes: options.nodes,
		FastNamespaceDeletion: options.fastNamespaces, FinishPodDeletion: options.finishPods,
	}
	// Each package's tests run in its own folder.
	if options.logsDir != "" {
		if settings.Logs, err = filepath.Abs(options.logsDir); err != nil {
			return err
		}
	}
	stderr := shellWorded{cmd.ErrOrStderr()}
	session, err := standin.NewSession(settings, stderr)
	if err != nil {
		return err
	}
	failure := runChild(cmd, args, session.Variables...)
	err = session.End()
	if !session.Launched() {
		fmt.Fprint(stderr, nothingLaunched)
	} else if failure != nil {
		fmt.Fprint(stderr, session.Report())
	}
	return errors.Join(failure, err)
}
