// Command kcmenv manages Kubernetes test binaries as setup-envtest does, with
// kube-controller-manager among them, and runs clusters for any command.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// exitFailure is what setup-envtest exits with.
const exitFailure = 2

func main() {
	logf.SetLogger(logr.New(logging.LineSink{Out: os.Stderr}))
	ctx, stop := signal.NotifyContext(context.Background(), heeded(os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)...)
	var status int
	if namedAsStandIn() {
		status = runStandIn(ctx)
	} else {
		status = run(ctx, config.ReadVariables(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
	}
	stop()
	os.Exit(status)
}

// heeded leaves out SIGHUP under nohup.
func heeded(signals ...os.Signal) []os.Signal {
	return slices.DeleteFunc(slices.Clone(signals), func(s os.Signal) bool { return s == syscall.SIGHUP && signal.Ignored(s) })
}

// An exitError ends the program with a particular status, and its cause may be nil.
type exitError struct {
	status int
	cause  error
}

func (e exitError) Error() string {
	if e.cause == nil {
		return ""
	}
	return e.cause.Error()
}

func run(ctx context.Context, variables config.Variables, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:   "kcmenv",
		Short: "Kubernetes test binaries and clusters, with kube-controller-manager",
		Long: `kcmenv manages the binaries that envtest needs, as setup-envtest does, and adds
kube-controller-manager. It also gives the controllers to unchanged envtest suites,
runs throwaway clusters for any command, and explains what is stuck.`,
		Example: `  kcmenv inject -- make test
  export KUBEBUILDER_ASSETS="$(kcmenv use 1.34 -p path)"
  kcmenv run --crds config/crd/bases -- kubectl get crds`,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(useCommand(variables), listCommand(variables), cleanupCommand(variables), sideloadCommand(variables),
		runCommand(variables), upCommand(), injectCommand(variables), whyCommand(), resetCommand(), controllersCommand(variables), versionCommand())
	acceptStoreFlags(root)
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())
	})
	root.SetArgs(args)
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	// Help goes to standard output only when it is asked for.
	root.RunE = func(cmd *cobra.Command, _ []string) error {
		return fmt.Errorf("give a command\n\n%s", cmd.UsageString())
	}

	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	if message := strings.TrimSpace(err.Error()); message != "" {
		fmt.Fprintln(stderr, "kcmenv:", cure.ForShell(message))
	}
	exit := exitError{status: exitFailure}
	errors.As(err, &exit)
	return exit.status
}
