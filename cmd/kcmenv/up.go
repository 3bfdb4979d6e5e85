package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

func upCommand() *cobra.Command {
	var options clusterFlags
	cmd := &cobra.Command{
		Use:   "up [flags]",
		Short: "Run clusters until Ctrl-C",
		Long: `Start clusters, print the line that exports KUBECONFIG, and stay in the foreground
until Ctrl-C. A suite attaches with USE_EXISTING_CLUSTER=true, and skips the start.
What the controllers delete is shown on standard error as it happens.`,
		Example: `  kcmenv up --kubeconfig dev.kubeconfig
  KUBECONFIG=$PWD/dev.kubeconfig USE_EXISTING_CLUSTER=true go test ./...`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return options.with(cmd, func(c clusters) error {
				if _, err := fmt.Fprintf(cmd.OutOrStdout(), "export KUBECONFIG=%s\n", process.Quote(c.kubeconfig)); err != nil {
					return err
				}
				fmt.Fprintf(cmd.ErrOrStderr(), "kcmenv: ready, with a matching kubectl in %s; press Ctrl-C to stop\n", c.binDir)
				<-cmd.Context().Done()
				return nil
			})
		},
	}
	options.register(cmd)
	return cmd
}
