package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

func whyCommand() *cobra.Command {
	var namespace string
	var target visitFlags
	cmd := &cobra.Command{
		Use:   "why [KIND/NAME] [-n NAMESPACE]",
		Short: "Explain why objects are terminating or not ready",
		Long: `Explain one object, or else everything that is terminating or not ready, on the
cluster of KUBECONFIG. It changes nothing. To find a webhook that is in the way it
makes dry runs, but on a cluster that kcmenv did not start, only on a named object.`,
		Example: `  kcmenv why
  kcmenv why namespace/shop
  kcmenv why deploy/web -n shop`,
		Args:              cobra.MaximumNArgs(2),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			// As for kubectl, a space does as well as the slash.
			kind, name, _ := strings.Cut(strings.Join(args, "/"), "/")
			if len(args) > 0 && (kind == "" || name == "" || strings.Contains(name, "/")) {
				return fmt.Errorf("%q is not KIND/NAME; give one such as pod/db-0, and its namespace with -n", strings.Join(args, " "))
			}
			return target.visit(cmd, func(v visited) error {
				ctx, cancel := context.WithTimeout(cmd.Context(), kube.DefaultTimeout)
				defer cancel()
				if len(args) == 0 {
					return survey(ctx, v, namespace, cmd.OutOrStdout())
				}
				answer, err := v.Why(ctx, kind, cmp.Or(namespace, v.namespace), name)
				if err == nil {
					_, err = fmt.Fprintln(cmd.OutOrStdout(), cure.ForShell(answer))
				}
				return err
			})
		},
	}
	cmd.Flags().StringVarP(&namespace, "namespace", "n", "", "the `NAMESPACE` (default: the context's for an object, and otherwise all)")
	target.register(cmd)
	return cmd
}

func survey(ctx context.Context, v visited, namespace string, out io.Writer) error {
	found, err := v.Reports().Survey(ctx, namespace, report.Whole)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(out, cmp.Or(cure.ForShell(found.Format(report.Whole)), "Nothing is terminating or unready."))
	return err
}
