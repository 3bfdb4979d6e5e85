package main

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func controllersCommand(variables config.Variables) *cobra.Command {
	var list string
	cmd := &cobra.Command{
		Use:   "controllers",
		Short: "List the controllers and presets, and mark the selected ones",
		Long: `List the controllers with their aliases, and the presets. A * marks those that
--controllers, KCM_CONTROLLERS and KCM_NODES select. The names come from the
installed kube-controller-manager, or from a built-in list if there is none.`,
		Example: `  KCM_CONTROLLERS=+accounts kcmenv controllers`,
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			catalog, err := installedCatalog(cmd.Context(), variables)
			if err != nil {
				return err
			}
			nodes, err := variables.NodeCount("", 0)
			if err != nil {
				return err
			}
			catalog = catalog.WithNodes(nodes > 0)
			selection, err := controllers.Select(catalog, controllers.List{Origin: "--controllers", Text: list}, variables.ControllerList())
			if err != nil {
				return err
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			fmt.Fprintln(table, "  CONTROLLER\tALIASES")
			for _, name := range catalog.Names() {
				fmt.Fprintf(table, "%s %s\t%s\n", mark(selection.Has(name)), name, strings.Join(controllers.Aliases(name), ", "))
			}
			fmt.Fprintln(table, "\n  PRESET\tCONTROLLERS")
			for _, preset := range catalog.Presets() {
				var names []string
				whole := true
				for _, name := range preset.Controllers {
					names = append(names, controllers.Aliases(name)[0])
					whole = whole && (selection.Has(name) || !slices.Contains(catalog.Names(), name))
				}
				fmt.Fprintf(table, "%s %s\t%s\n", mark(whole), preset.Name, strings.Join(names, ", "))
			}
			fmt.Fprint(table, "  all\tthose that kube-controller-manager enables by default\n  none\tno controller manager at all\n")
			return table.Flush()
		},
	}
	cmd.Flags().StringVar(&list, "controllers", "", controllersUsage)
	return cmd
}

func mark(selected bool) string {
	if selected {
		return "*"
	}
	return " "
}

const controllersUsage = "the controllers, such as +accounts,-gc; KCM_CONTROLLERS applies on top"

// installedCatalog asks the installed controller manager for its controllers, or else returns the built-in list.
func installedCatalog(ctx context.Context, variables config.Variables) (controllers.Catalog, error) {
	fetcher, err := binaries.NewFetcher(variables.Getenv, kcmenv.DefaultBinaryAssetsIndexURL)
	if err != nil {
		return controllers.Catalog{}, err
	}
	if path := fetcher.InstalledManager(ctx); path != "" {
		return kcm.ReadCatalog(ctx, path, 0)
	}
	return controllers.KnownCatalog(), nil
}
