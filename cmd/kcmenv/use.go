package main

import (
	"cmp"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

func useCommand(variables config.Variables) *cobra.Command {
	unselected := func() (string, string) {
		return cmp.Or(variables.Getenv("ENVTEST_K8S_VERSION"), "latest"), "ENVTEST_K8S_VERSION"
	}
	return storeCommand(variables, &cobra.Command{
		Use:       "use [VERSION]",
		ValidArgs: []string{"latest", "latest-on-disk"},
		Short:     "Print a folder with all four binaries, and fetch it if need be",
		Long: `Print a folder with etcd, kube-apiserver, kubectl and kube-controller-manager, and
fetch what is missing from the sources in KCM_SOURCES. VERSION defaults to
ENVTEST_K8S_VERSION, and then to latest. If KCM_NODES asks for simulated nodes, the
folder also has kube-scheduler.`,
		Example: `  kcmenv use 1.34 --bin-dir bin -p path
  eval "$(kcmenv use -i -p env)"`,
	}, unselected, func(c *storeCall) error {
		if dir := variables.Getenv("KUBEBUILDER_ASSETS"); c.useEnv && dir != "" {
			if version, platform, ok := binaries.Describe(dir); ok {
				return c.print.write(c.OutOrStdout(), version, platform, dir)
			}
		}
		use := c.fetcher.Use
		if nodes, err := variables.NodeCount("", 0); err != nil {
			return err
		} else if nodes > 0 {
			use = c.fetcher.UseWithScheduler
		}
		set, err := use(c.Context(), c.selector)
		if err != nil {
			return err
		}
		return c.printSet(set)
	})
}
