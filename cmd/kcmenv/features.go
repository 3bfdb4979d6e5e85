package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// featureFlags are the flags that run, up and inject share.
type featureFlags struct {
	controllers, version, logsDir string
	nodes                         int
	fastNamespaces, finishPods    bool
}

func (f *featureFlags) register(cmd *cobra.Command) {
	set := cmd.Flags()
	set.StringVar(&f.controllers, "controllers", "", controllersUsage)
	set.IntVar(&f.nodes, "nodes", 0, "the `NUMBER` of simulated nodes in each cluster, on which pods become Ready; KCM_NODES overrides it")
	set.BoolVar(&f.fastNamespaces, "fast-namespace-deletion", false, "delete namespaces without the controller's five-second wait; KCM_FAST_NAMESPACE_DELETION overrides it")
	set.BoolVar(&f.finishPods, "finish-pod-deletion", false, "finish deleting pods that wait for a kubelet; KCM_FINISH_POD_DELETION overrides it")
	set.StringVar(&f.version, "k8s-version", "", "the Kubernetes `VERSION`, fetched if need be (default: as the library finds it)")
	set.StringVar(&f.logsDir, "logs", "", "a `DIR` to export each cluster's logs to at the end")
	_ = cmd.MarkFlagDirname("logs")
}

// check refuses bad flags before anything starts.
func (f *featureFlags) check() error {
	if _, err := binaries.ParseSelector(f.version); err != nil {
		return fmt.Errorf("--k8s-version: %w", err)
	}
	if _, err := (config.Variables{}).NodeCount("--nodes", f.nodes); err != nil {
		return err
	}
	if _, err := controllers.Preselect(f.nodes > 0, controllers.List{Origin: "--controllers", Text: f.controllers}); err != nil {
		return err
	}
	if f.logsDir != "" {
		if err := os.MkdirAll(f.logsDir, 0o755); err != nil {
			return fmt.Errorf("--logs: %w", err)
		}
	}
	return nil
}
