package main

import (
	"fmt"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/config"
)

func listCommand(variables config.Variables) *cobra.Command {
	return storeCommand(variables, &cobra.Command{
		Use:   "list [VERSION]",
		Short: "List the versions that are installed and on offer",
		Long:  "List the matching versions that are installed, and those that the first source with any offers.",
		Example: `  kcmenv list 1.34
  kcmenv list -i --os '*' --arch '*'`,
	}, anyVersion, func(c *storeCall) error {
		installed, err := c.fetcher.Installed(c.selector)
		if err != nil {
			return err
		}
		available, err := c.fetcher.Available(c.Context(), c.selector)
		if err != nil {
			return fmt.Errorf("%w\n-i lists only what is installed", err)
		}
		table := tabwriter.NewWriter(c.OutOrStdout(), 4, 4, 2, ' ', 0)
		for _, release := range installed {
			fmt.Fprintf(table, "(installed)\tv%s\t%s\n", release.Version, release.Platform)
		}
		for _, release := range available {
			fmt.Fprintf(table, "(available)\tv%s\t%s\n", release.Version, release.Platform)
		}
		return table.Flush()
	})
}
