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

// A visited cluster is that of KUBECONFIG's current context.
type visited struct {
	*cluster.Cluster
	server, namespace string
}

func visit(cmd *cobra.Command, do func(visited) error) error {
	kubeconfig := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(clientcmd.NewDefaultClientConfigLoadingRules(), nil)
	admin, err := kubeconfig.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New(`found no cluster; set KUBECONFIG, such as with the line that "kcmenv up" prints`)
	} else if err != nil {
		return fmt.Errorf("read KUBECONFIG: %w", err)
	}
	v := visited{server: admin.Host}
	if v.namespace, _, err = kubeconfig.Namespace(); err != nil {
		return fmt.Errorf("read KUBECONFIG: %w", err)
	}
	cfg, err := config.Read(config.Fields{
		Mode: config.Visited, Manager: config.Manager{Args: envtest.EmptyArguments()},
		Extras: config.Extras{Logger: logging.Lines(cmd.ErrOrStderr(), false)},
	})
	if err != nil {
		return err
	}
	if v.Cluster, err = cluster.Start(cmd.Context(), cfg, plane.New(envtest.Environment{Config: admin}, nil)); err != nil {
		return err
	}
	return errors.Join(do(v), v.Stop())
}
