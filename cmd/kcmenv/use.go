package main

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

func useCommand(variables config.Variables) *cobra.Command {
	unselected := func() (binaries.Selector, error) {
		if version := variables.Getenv("ENVTEST_K8S_VERSION"); version != "" {
			return parseSelector(version, "ENVTEST_K8S_VERSION")
		}
		return binaries.NewestIfPossible(), nil
	}
	var inject bool
	cmd := storeCommand(variables, &cobra.Command{
		Use:       "use [VERSION]",
		ValidArgs: []string{"latest", "latest-on-disk"},
		Short:     "Print a folder with all four binaries, and fetch it if need be",
		Long: `Print a folder with etcd, kube-apiserver, kubectl and kube-controller-manager, and
fetch what is missing from the sources in KCM_SOURCES. VERSION defaults to
ENVTEST_K8S_VERSION, and then to the newest on offer, or without a network to the
newest installed. If KCM_NODES asks for simulated nodes, the folder also has
kube-scheduler.

With --inject, the folder's etcd and kube-apiserver are stand-ins, as under "kcmenv
inject". Any envtest suite that uses it gets the controllers.`,
		Example: `  kcmenv use 1.34 --bin-dir bin -p path
  eval "$(kcmenv use -i -p env)"
  KUBEBUILDER_ASSETS="$(kcmenv use --inject -p path)" go test ./...`,
	}, unselected, func(c *storeCall) error {
		if inject && runtime.GOOS == "windows" {
			return errNoStandIns
		} else if inject && c.fetcher.Platform != binaries.Native() {
			return fmt.Errorf("--inject makes stand-ins from this program, which is for %s; leave out --os and --arch", binaries.Native())
		}
		if dir := binaries.AssetsFolder(variables.Getenv); c.useEnv && dir != "" {
			if version, platform, ok := binaries.Describe(dir); ok && inject {
				return errors.New(`--inject works only on the store, and not with --use-env or ENVTEST_USE_ENV; "kcmenv inject" works with KUBEBUILDER_ASSETS`)
			} else if ok {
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
		if err == nil && inject {
			set, err = installStandIns(c, set)
		}
		if err != nil {
			return err
		}
		return c.printSet(set)
	})
	cmd.Flags().BoolVar(&inject, "inject", false, "print a folder that gives any envtest suite the controllers")
	return cmd
}

func installStandIns(c *storeCall, set binaries.Set) (binaries.Set, error) {
	program, err := os.Executable()
	if err != nil {
		return binaries.Set{}, err
	}
	return c.fetcher.InstallStandIns(c.Context(), set, program)
}
