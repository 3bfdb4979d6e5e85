package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const selectorHelp = `
A version is selected as in setup-envtest, with or without a leading v:
  1.34.1          exactly that
  1.34, 1.34.x    the newest 1.34 installed, or else on offer
  ~1.34.1         the same, but no older than 1.34.1
  <1.34, <=1.34   older versions
  1.34.x!         the newest 1.34 on offer, even if one is installed
  latest          the newest on offer
  latest-on-disk  the newest installed`

// storeFlags are setup-envtest's flags. As there, every verb takes all of them.
type storeFlags struct {
	binDir, os, arch, index              string
	print                                printFormat
	installedOnly, force, verify, useEnv bool
}

func (s *storeFlags) register(set *pflag.FlagSet, variables config.Variables) {
	s.print = "overview"
	set.StringVar(&s.binDir, "bin-dir", "", "the store (default KCM_BIN_DIR, or kcmenv in your cache folder)")
	set.StringVar(&s.os, "os", binaries.Native().OS, "the operating system; '*' for any in list and cleanup")
	set.StringVar(&s.arch, "arch", binaries.Native().Arch, "the architecture; '*' for any in list and cleanup")
	set.StringVar(&s.index, "index", "", "the URL of the envtest index (default KCM_INDEX_URL, or envtest's)")
	set.VarP(&s.print, "print", "p", "what to print")
	set.BoolVarP(&s.installedOnly, "installed-only", "i", variables.Getenv("ENVTEST_INSTALLED_ONLY") != "", "fetch nothing (or set ENVTEST_INSTALLED_ONLY)")
	set.BoolVar(&s.force, "force", false, "fetch even what is installed")
	set.BoolVar(&s.verify, "verify", true, "verify the checksums of downloads")
	set.BoolVar(&s.useEnv, "use-env", variables.Getenv("ENVTEST_USE_ENV") != "", "print KUBEBUILDER_ASSETS if it is set (or set ENVTEST_USE_ENV)")
	set.StringP("v", "v", "", "accepted for setup-envtest's sake, and ignored")
	set.Lookup("v").Hidden = true
}

// acceptStoreFlags makes a command take the flags and ignore them. On the root,
// that is how cobra finds the verb in "kcmenv -i use".
func acceptStoreFlags(cmd *cobra.Command) {
	new(storeFlags).register(cmd.Flags(), config.Variables{})
	cmd.Flags().VisitAll(func(flag *pflag.Flag) { flag.Hidden = true })
}

// A storeCall is one use of a verb that works on the store.
type storeCall struct {
	*cobra.Command
	storeFlags
	fetcher  *binaries.Fetcher
	selector binaries.Selector
}

// storeCommand gives a verb the store's flags and its VERSION argument. unselected
// returns the selector to use when that argument is left out.
func storeCommand(variables config.Variables, cmd *cobra.Command, unselected func() (binaries.Selector, error), do func(*storeCall) error) *cobra.Command {
	call := &storeCall{Command: cmd}
	call.register(cmd.Flags(), variables)
	cmd.Long = cmd.Long + "\n" + selectorHelp
	cmd.Args = cobra.MaximumNArgs(1)
	if len(cmd.ValidArgs) == 0 {
		cmd.ValidArgsFunction = cobra.NoFileCompletions
	}
	_ = cmd.RegisterFlagCompletionFunc("print", cobra.FixedCompletions(printFormats(), cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.MarkFlagDirname("bin-dir")
	cmd.RunE = func(_ *cobra.Command, args []string) (err error) {
		if len(args) > 0 && args[0] != "" {
			call.selector, err = parseSelector(args[0], "the version")
		} else {
			call.selector, err = unselected()
		}
		if err != nil {
			return err
		}
		if call.fetcher, err = binaries.NewFetcher(variables.Getenv, kcmenv.DefaultBinaryAssetsIndexURL); err != nil {
			return err
		}
		f := call.fetcher
		if call.binDir != "" {
			f.Store = binaries.StoreAt(call.binDir)
		}
		f.Platform, f.IndexURL = binaries.Platform{OS: call.os, Arch: call.arch}, cmp.Or(call.index, f.IndexURL)
		f.InstalledOnly, f.Force, f.SkipChecksums = call.installedOnly, call.force, !call.verify
		f.Status = newStatus(cmd.ErrOrStderr(), variables)
		return do(call)
	}
	return cmd
}

func parseSelector(text, origin string) (binaries.Selector, error) {
	selector, err := binaries.ParseSelector(text)
	if err != nil {
		return selector, fmt.Errorf("%s: %w", origin, err)
	}
	return selector, nil
}

func anyVersion() (binaries.Selector, error) { return binaries.ParseSelector("") }

type printFormat string

func printFormats() []string { return []string{"overview", "path", "env"} }

func (f *printFormat) String() string { return string(*f) }

func (*printFormat) Type() string { return "overview|path|env" }

func (f *printFormat) Set(value string) error {
	if !slices.Contains(printFormats(), value) {
		return fmt.Errorf("use one of %s", f.Type())
	}
	*f = printFormat(value)
	return nil
}

// write prints what setup-envtest would, to the byte for path and env.
func (f *printFormat) write(out io.Writer, version, platform, dir string) (err error) {
	switch *f {
	case "path":
		_, err = fmt.Fprint(out, dir)
	case "env":
		_, err = fmt.Fprintf(out, "export KUBEBUILDER_ASSETS=%s\n", process.Quote(dir))
	default:
		_, err = fmt.Fprintf(out, "Version: %s\nOS/Arch: %s\nPath: %s\n", version, platform, dir)
	}
	return err
}

func (c *storeCall) printSet(set binaries.Set) error {
	return c.print.write(c.OutOrStdout(), set.Version.String(), set.Platform.String(), set.Dir)
}
