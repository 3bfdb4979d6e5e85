package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/access"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// lookPatience bounds the report on a command that has failed.
const lookPatience = 5 * time.Second

func runCommand(variables config.Variables) *cobra.Command {
	var options clusterFlags
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run a command against throwaway clusters",
		Long: `Start clusters, run a command with KUBECONFIG set and the matching kubectl on
PATH, and tear down. Standard input, signals and the exit status pass through.
If the command fails, say what is stuck or not ready.`,
		Example: `  kcmenv run -- kubectl get namespaces
  kcmenv run --cluster hub --cluster east --controllers +accounts -- ./e2e.sh`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("give a command to run, as in: kcmenv run -- kubectl get namespaces")
			}
			if _, err := exec.LookPath(args[0]); err != nil && args[0] != binaries.Kubectl {
				return notStarted(err)
			}
			return options.with(cmd, func(c clusters) error { return runAgainst(cmd, c, variables.Getenv("PATH"), args) })
		},
	}
	options.register(cmd)
	// What follows the command's name is the command's, even without "--".
	cmd.Flags().SetInterspersed(false)
	return cmd
}

func runAgainst(cmd *cobra.Command, c clusters, searchPath string, args []string) error {
	if ours, err := exec.LookPath(filepath.Join(c.binDir, binaries.Kubectl)); err == nil && args[0] == binaries.Kubectl {
		args[0] = ours
	}
	err := runChild(cmd, args, "KUBECONFIG="+c.kubeconfig, fmt.Sprintf("PATH=%s%c%s", c.binDir, os.PathListSeparator, searchPath))
	if err != nil {
		// The signal that ended the command has ended the context too.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(cmd.Context()), lookPatience)
		defer cancel()
		fmt.Fprint(shellWorded{cmd.ErrOrStderr()}, whatIsStuck(ctx, c))
	}
	return err
}

func whatIsStuck(ctx context.Context, c clusters) (text string) {
	for _, name := range slices.Sorted(maps.Keys(c.fleet)) {
		running, err := access.Cluster(c.fleet[name])
		if err != nil {
			continue
		}
		// A cluster that cannot be read has died, which its Stop reports.
		found, _ := running.Reports().Survey(ctx, "", report.Short)
		if sections := found.Format(report.Short); sections != "" {
			text += fmt.Sprintf("kcmenv: how the command left cluster %s\n%s\n", name, sections)
		}
	}
	return text
}
