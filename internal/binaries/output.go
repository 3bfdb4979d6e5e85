package binaries

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"k8s.io/client-go/util/retry"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	probeTimeout = 30 * time.Second
	listTimeout  = 2 * time.Minute
)

// WithPatience bounds the wait for a binary's answer, unless the caller has set a deadline.
func WithPatience(ctx context.Context, startTimeout time.Duration) (context.Context, context.CancelFunc) {
	if _, has := ctx.Deadline(); has {
		return context.WithCancel(ctx)
	}
	patience := max(probeTimeout, startTimeout)
	return context.WithTimeoutCause(ctx, patience, fmt.Errorf("no answer in %s", patience))
}

// Output runs a binary that is expected to print something and exit.
func Output(ctx context.Context, path string, args ...string) (string, error) {
	ctx, cancel := WithPatience(ctx, 0)
	defer cancel()
	var output string
	// A fork elsewhere in this process may briefly hold a new file open for writing, so that it
	// cannot be run. A binary that exits with an error is retried too, because envtest would retry it.
	mayPass := func(err error) bool {
		var exit *exec.ExitError
		return ctx.Err() == nil && (errors.Is(err, syscall.ETXTBSY) || errors.As(err, &exit))
	}
	err := retry.OnError(retry.DefaultBackoff, mayPass, func() error {
		stdout, stderr, err := capture(ctx, exec.CommandContext(ctx, path, args...))
		output = string(stdout) + string(stderr)
		return err
	})
	command := path + " " + strings.Join(args, " ")
	switch {
	case err == nil:
		return output, nil
	case ctx.Err() != nil:
		return "", fmt.Errorf("%s: %w", command, context.Cause(ctx))
	case output == "":
		return "", fmt.Errorf("%s: %w", command, err)
	default:
		return "", fmt.Errorf("%s: %w%s", command, err, process.Excerpt(output))
	}
}

// toolOutput returns the standard output of a query to conda or go.
func toolOutput(ctx context.Context, dir string, env []string, tool string, args ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, listTimeout)
	defer cancel()
	return runTool(ctx, dir, env, tool, args...)
}

// runTool is toolOutput without its time limit.
func runTool(ctx context.Context, dir string, env []string, tool string, args ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, tool, args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), env...)
	stdout, stderr, err := capture(ctx, cmd)
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w%s", filepath.Base(tool), strings.Join(args, " "), err, process.Excerpt(string(stdout)+string(stderr)))
	}
	return stdout, nil
}

// capture reads a command's output until it ends or ctx does. WaitDelay would
// also bound the wait, but fails a healthy command when the machine is busy.
func capture(ctx context.Context, cmd *exec.Cmd) (stdout, stderr []byte, err error) {
	outPipe, outErr := cmd.StdoutPipe()
	errPipe, errErr := cmd.StderrPipe()
	if err := cmp.Or(outErr, errErr); err != nil {
		return nil, nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, nil, err
	}
	// A grandchild may keep the pipes open after the command has been killed.
	defer context.AfterFunc(ctx, func() { _, _ = outPipe.Close(), errPipe.Close() })()
	read := make(chan struct{})
	go func() {
		defer close(read)
		stderr, errErr = io.ReadAll(errPipe)
	}()
	stdout, outErr = io.ReadAll(outPipe)
	<-read
	return stdout, stderr, cmp.Or(cmd.Wait(), outErr, errErr)
}
