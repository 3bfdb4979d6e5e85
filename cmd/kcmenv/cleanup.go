package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/config"
)

func cleanupCommand(variables config.Variables) *cobra.Command {
	return storeCommand(variables, &cobra.Command{
		Use:   "cleanup [VERSION]",
		Short: "Remove versions from the store",
		Long: `Remove every matching version from the store. With no VERSION, or with latest or
latest-on-disk, that is all of this platform's.`,
		Example: `  kcmenv cleanup '<1.33'`,
	}, anyVersion, func(c *storeCall) error {
		removed, err := c.fetcher.Remove(c.Context(), c.selector)
		out := c.OutOrStdout()
		if err != nil {
			out = c.ErrOrStderr()
		}
		for _, release := range removed {
			fmt.Fprintf(out, "removed %s (%s)\n", release.Version, release.Platform)
		}
		return err
	})
}
