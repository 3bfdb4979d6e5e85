package binaries

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

const heartbeat = 10 * time.Second

var errNoExec = errors.New("the store seems to be mounted noexec; set KCM_BIN_DIR (or --bin-dir) to a folder that allows running programs")

// A source is one place that binaries come from.
type source interface {
	name() string
	// offers lists the releases on offer for a platform, which may be a wildcard.
	offers(ctx context.Context, platform Platform) ([]Release, error)
	// fetch puts as many of the named binaries as it can into the job's folder,
	// and returns why not the others.
	fetch(ctx context.Context, job job, names []string) error
}

// A job is the staging of one release.
type job struct {
	release Release
	dir     string
	tx      *transaction
}

func (j job) path(name string) string {
	return filepath.Join(j.dir, fileName(name, j.release.Platform))
}

// missing returns those of names that are not staged yet.
func (j job) missing(names []string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool {
		return hasFiles(j.dir, []string{name}, j.release.Platform)
	})
}

// keepWorking unstages those of names that fail their check, and says why.
func (j job) keepWorking(ctx context.Context, names []string) error {
	var errs []error
	for _, name := range names {
		if !hasFiles(j.dir, []string{name}, j.release.Platform) {
			continue
		}
		if err := check(ctx, j.dir, name, j.release); errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("%w: %w", err, errNoExec)
		} else if err != nil {
			errs = append(errs, err, os.Remove(j.path(name)))
		}
	}
	return errors.Join(errs...)
}

// takeFrom stages what src has of names, and returns the reasons for the rest.
func (j job) takeFrom(ctx context.Context, src source, names []string) error {
	err := src.fetch(ctx, j, names)
	return errors.Join(err, j.keepWorking(ctx, names))
}

// run runs a tool that may take minutes, showing that it is alive. The tool
// dies with this process.
func (j job) run(ctx context.Context, status Status, doing string, command process.Command) error {
	log, err := j.tx.guard.Log(filepath.Base(command.Path))
	if err != nil {
		return err
	}
	command.Log = log
	done := make(chan error, 1)
	go func() { done <- j.tx.guard.Run(ctx, command) }()
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for began := time.Now(); ; {
		select {
		case err := <-done:
			return err
		case <-ticker.C:
			status.Say(fmt.Sprintf("still %s (%s)", doing, time.Since(began).Round(time.Second)))
		}
	}
}

// failures collects why each source did not deliver.
type failures struct {
	reasons []string
}

// add notes a source's failure. It returns an error if no other source may be tried.
func (f *failures) add(ctx context.Context, src source, err error) error {
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, errChecksum), errors.Is(err, errNoExec):
		return err
	case isFull(err):
		return writeError(err)
	default:
		for reason := range strings.SplitSeq(strings.ReplaceAll(err.Error(), "\n  ", "\x00"), "\n") {
			reason = src.name() + ": " + strings.ReplaceAll(reason, "\x00", "\n    ")
			if !slices.Contains(f.reasons, reason) {
				f.reasons = append(f.reasons, reason)
			}
		}
	}
	return nil
}

// error lists the reasons. Its advice takes the named binary as the example.
func (f *failures) error(wanted, name string) error {
	return fmt.Errorf("no source has %s:\n  %s\n"+
		"KCM_SOURCES chooses the sources, and KCM_INDEX_URL and KCM_RELEASE_URL name a mirror; %s",
		wanted, strings.Join(f.reasons, "\n  "), ownBinaryAdvice(name))
}

// describe says whose version it gives, since etcd has versions of its own.
func describe(names []string, version fmt.Stringer, platform Platform) string {
	return fmt.Sprintf("%s for Kubernetes %s on %s", strings.Join(names, ", "), version, platform)
}

func ownBinaryAdvice(name string) string {
	return fmt.Sprintf("if you have the binary, \"kcmenv sideload\" stores it from a .tar.gz, and a test without DownloadBinaryAssets takes it from KUBEBUILDER_ASSETS or %s", assetVariable(name))
}
