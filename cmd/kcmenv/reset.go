package main

import (
	"fmt"

	"github.com/spf13/cobra"
)

func resetCommand() *cobra.Command {
	var target visitFlags
	cmd := &cobra.Command{
		Use:   "reset",
		Short: "Take a cluster of kcmenv's back to how it started",
		Long: `Remove everything that has been created on the cluster of KUBECONFIG since "kcmenv up"
started it, strip finalizers where that is needed, and restore what has been changed or
deleted. A cluster that the kcmenv command did not start for this user is refused.`,
		Example: `  kcmenv reset --kubeconfig dev.kubeconfig
  kcmenv reset --context east`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return target.visit(cmd, func(v visited) error {
				if v.Features().Foreign {
					return fmt.Errorf("refusing to reset the cluster at %s, which the kcmenv command did not start for this user; "+
						"set KUBECONFIG to the file of a running \"kcmenv up\"", v.server)
				}
				if err := v.Reset(cmd.Context()); err != nil {
					return err
				}
				fmt.Fprintf(cmd.ErrOrStderr(), "kcmenv: removed what had been created on the cluster at %s since its start\n", v.server)
				return nil
			})
		},
	}
	target.register(cmd)
	return cmd
}
