package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

// A shell's exit statuses.
const (
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

func runCommand(variables config.Variables) *cobra.Command {
	var options clusterFlags
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run a command against throwaway clusters",
		Long: `Start clusters, run a command with KUBECONFIG set and the matching kubectl on
PATH, and tear down. Standard input, signals and the exit status pass through.`,
		Example: `  kcmenv run -- kubectl get namespaces
  kcmenv run --cluster hub --cluster east --controllers +accounts -- ./e2e.sh`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("give a command to run, as in: kcmenv run -- kubectl get namespaces")
			}
			if _, err := exec.LookPath(args[0]); err != nil && args[0] != binaries.Kubectl {
				return notStarted(err)
			}
			return options.with(cmd.Context(), cmd.ErrOrStderr(), func(c clusters) error { return runChild(cmd, c, variables.Getenv("PATH"), args) })
		},
	}
	options.register(cmd)
	// What follows the command's name is the command's, even without "--".
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func notStarted(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{status: exitNotFound, cause: err}
	}
	return exitError{status: exitNotExecutable, cause: err}
}

func runChild(cmd *cobra.Command, c clusters, searchPath string, args []string) error {
	if ours, err := exec.LookPath(filepath.Join(c.binDir, binaries.Kubectl)); err == nil && args[0] == binaries.Kubectl {
		args[0] = ours
	}
	child := exec.Command(args[0], args[1:]...)
	child.Stdin, child.Stdout, child.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	child.Env = append(child.Environ(), "KUBECONFIG="+c.kubeconfig, fmt.Sprintf("PATH=%s%c%s", c.binDir, os.PathListSeparator, searchPath))

	signals := make(chan os.Signal, len(forwardedSignals))
	signal.Notify(signals, heeded(forwardedSignals...)...)
	defer signal.Stop(signals)
	if err := cmd.Context().Err(); err != nil {
		return err
	}
	if err := child.Start(); err != nil {
		return notStarted(err)
	}
	done := make(chan error, 1)
	go func() { done <- child.Wait() }()
	for {
		select {
		case received := <-signals:
			if !terminalSentToChild(received) {
				_ = child.Process.Signal(received) // It fails only if the child has just exited.
			}
		case err := <-done:
			var exit *exec.ExitError
			if !errors.As(err, &exit) {
				return err
			}
			if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
				return exitError{status: exitSignalBase + int(status.Signal())}
			}
			return exitError{status: exit.ExitCode()}
		}
	}
}
