package binaries

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/process"
)

var errNoExec = errors.New("the store seems to be mounted noexec; set KCM_BIN_DIR (or --bin-dir) to a folder that allows running programs")

// A source is one place that binaries come from.
type source interface {
	name() string
	// offers lists the releases on offer for a platform, which may be a wildcard.
	offers(ctx context.Context, platform Platform) ([]Release, error)
	// prebuilt reports whether it can supply the named binaries of a release without a build.
	// That says nothing of etcd, which is quick to build.
	prebuilt(ctx context.Context, release Release, names []string) (bool, error)
	// fetch puts as many of the named binaries as it can into the job's folder,
	// and returns why the others are missing.
	fetch(ctx context.Context, job job, names []string) error
}

// A job collects the binaries of one release in a staging folder, until they are committed to the store.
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

// keepWorking checks the named binaries. It removes those that fail from the staging folder, and says why.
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

// takeFrom stages as many of the named binaries as src has, and returns why the others are missing.
func (j job) takeFrom(ctx context.Context, src source, names []string) error {
	err := src.fetch(ctx, j, names)
	return errors.Join(err, j.keepWorking(ctx, names))
}

// run runs a tool that may take minutes. The tool is killed if this process dies.
func (j job) run(ctx context.Context, status Status, doing string, command process.Command) error {
	log, err := j.tx.guard.Log(filepath.Base(command.Path))
	if err != nil {
		return err
	}
	command.Log = log
	return status.During(doing, func() error { return j.tx.guard.Run(ctx, command) })
}
