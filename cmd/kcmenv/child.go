package main

import (
	"errors"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
)

// A shell's exit statuses.
const (
	exitNotExecutable = 126
	exitNotFound      = 127
	exitSignalBase    = 128
)

func notStarted(err error) error {
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return exitError{status: exitNotFound, cause: err}
	}
	return exitError{status: exitNotExecutable, cause: err}
}

// runChild runs a command with some more variables, and passes streams, signals and the exit status through.
func runChild(cmd *cobra.Command, args []string, variables ...string) error {
	child := exec.Command(args[0], args[1:]...)
	child.Stdin, child.Stdout, child.Stderr = cmd.InOrStdin(), cmd.OutOrStdout(), cmd.ErrOrStderr()
	child.Env = append(child.Environ(), variables...)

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
