package main

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	"github.com/kcmenv/envtest-kcm/internal/config"
)

func sideloadCommand(variables config.Variables) *cobra.Command {
	return storeCommand(variables, &cobra.Command{
		Use:   "sideload VERSION",
		Short: "Install a version from a .tar.gz on standard input",
		Long: `Install an exact version from a .tar.gz on standard input. If the archive lacks
kube-controller-manager, as envtest's own do, that is fetched.`,
		Example: `  kcmenv sideload 1.34.1 < envtest-v1.34.1-linux-amd64.tar.gz`,
	}, anyVersion, func(c *storeCall) error {
		set, err := c.fetcher.Sideload(c.Context(), c.selector, interruptible(c.Context(), c.InOrStdin()))
		if err != nil {
			return err
		}
		return c.printSet(set)
	})
}

// interruptible lets Ctrl-C end a read from a terminal or an idle pipe.
func interruptible(ctx context.Context, in io.Reader) io.Reader {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(writer, in)
		writer.CloseWithError(err)
	}()
	return reader
}
