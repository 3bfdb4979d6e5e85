package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/standin"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// namedAsStandIn reports whether this program was run under the name of a binary that envtest launches.
func namedAsStandIn() bool {
	return slices.Contains([]string{binaries.Etcd, binaries.APIServer, binaries.Kubectl}, filepath.Base(os.Args[0]))
}

// runStandIn returns the exit status, which is the real binary's if that has failed.
func runStandIn(ctx context.Context) int {
	s, found := binaries.FindStandIn(os.Args[0])
	if !found {
		fmt.Fprintf(os.Stderr, "kcmenv: %s is a stand-in, and works only in the folder that \"kcmenv use --inject\" prints; link to it there, and do not copy it\n", os.Args[0])
		return exitFailure
	}
	// A cluster that is kept outlives whatever reads its output.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	err := standin.Run(ctx, s, os.Args[1:], kcmenv.DefaultBinaryAssetsIndexURL)
	if death := (process.ExitError{}); errors.As(err, &death) && !death.Signaled {
		return death.Code
	} else if err != nil {
		return exitFailure
	}
	return 0
}
