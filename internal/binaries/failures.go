package binaries

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// failures collects why each source did not deliver.
type failures struct {
	reasons []string
	// goTooOld is set if one reason is that a build needs a newer Go.
	goTooOld bool
}

// add notes a source's failure. It returns an error if no other source may be tried.
func (f *failures) add(ctx context.Context, src source, err error) error {
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case isFull(err):
		return writeError(err)
	case isFinal(err):
		return err
	default:
		f.goTooOld = f.goTooOld || errors.As(err, &oldGoError{})
		// Each joined error is a reason of its own. Indented lines, such as a tool's output, stay with theirs.
		for reason := range strings.SplitSeq(strings.ReplaceAll(err.Error(), "\n  ", "\x00"), "\n") {
			reason = src.name() + ": " + strings.ReplaceAll(reason, "\x00", "\n    ")
			if !slices.Contains(f.reasons, reason) {
				f.reasons = append(f.reasons, reason)
			}
		}
	}
	return nil
}

// isFinal reports whether the user must hear of a fault, even if something else could be downloaded instead.
func isFinal(err error) bool {
	return errors.Is(err, errChecksum) || errors.Is(err, errNoExec) || isFull(err)
}

// tell gives the user the reasons that they have not had yet, before something else is tried.
func (f *Fetcher) tell(failed failures) {
	for _, reason := range failed.reasons {
		// conda never has etcd, so that is worth saying only if no other source has it either.
		if !slices.Contains(f.told, reason) && !strings.HasSuffix(reason, errCondaEtcd.Error()) {
			f.told = append(f.told, reason)
			f.Status.Say("cannot fetch from " + reason)
		}
	}
}

// A noSourceError says that every source has failed.
type noSourceError struct {
	failures
	wanted string
	// example is the binary that the advice names.
	example string
}

func (f *failures) error(wanted, example string) error {
	return noSourceError{failures: *f, wanted: wanted, example: example}
}

func (e noSourceError) Error() string {
	return fmt.Sprintf(`no source has %s:
  %s
KCM_SOURCES chooses the sources. KCM_INDEX_URL and KCM_RELEASE_URL name a mirror.
If you have the binary, "kcmenv sideload" stores it from a .tar.gz. A test without
DownloadBinaryAssets also takes it from KUBEBUILDER_ASSETS or %s.`,
		e.wanted, strings.Join(e.reasons, "\n  "), assetVariable(e.example))
}

// describe says that the version is Kubernetes', because etcd has versions of its own.
func describe(names []string, version fmt.Stringer, platform Platform) string {
	return fmt.Sprintf("%s for Kubernetes %s on %s", strings.Join(names, ", "), version, platform)
}

// forbidden is the error for binaries that are missing when fetching is not allowed.
func forbidden(lack string, names []string) error {
	command := "kcmenv use VERSION"
	if slices.Contains(names, Scheduler) {
		command = "KCM_NODES=1 " + command
	}
	return fmt.Errorf("%s,\nand ENVTEST_INSTALLED_ONLY, --installed-only or latest-on-disk forbids fetching.\nRun %q without them first, on the same store", lack, command)
}
