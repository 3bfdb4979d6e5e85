package main

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// visitFlags say which running cluster a command is about, as kubectl's do.
type visitFlags struct{ kubeconfig, context string }

func (f *visitFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.kubeconfig, "kubeconfig", "", "the kubeconfig `FILE` (default: KUBECONFIG, or ~/.kube/config)")
	cmd.Flags().StringVar(&f.context, "context", "", "the `NAME` of the kubeconfig's context (default: the current one)")
}

// A visited cluster is one that is running already.
type visited struct {
	*cluster.Cluster
	server, namespace string
}

func (f *visitFlags) visit(cmd *cobra.Command, do func(visited) error) error {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = f.kubeconfig
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: f.context})
	admin, err := kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New(`found no cluster; give --kubeconfig, or set KUBECONFIG, such as with the line that "kcmenv up" prints`)
	}
	if err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	namespace, _, err := kubeconfig.Namespace()
	if err != nil {
		return fmt.Errorf("read the kubeconfig: %w", err)
	}
	cfg, err := config.Read(config.Fields{
		Mode: config.Visited, Manager: config.Manager{Args: envtest.EmptyArguments()},
		Extras: config.Extras{Logger: logging.Lines(cmd.ErrOrStderr(), false)},
	})
	if err != nil {
		return err
	}
	c, err := cluster.Start(cmd.Context(), cfg, plane.New(envtest.Environment{Config: admin}, nil))
	if err != nil {
		return err
	}
	return errors.Join(do(visited{Cluster: c, server: admin.Host, namespace: namespace}), c.Stop())
}
