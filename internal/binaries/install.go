package binaries

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// A Set is a folder of binaries of one release.
type Set struct {
	Release
	Dir string
}

// Path returns the path of one binary.
func (s Set) Path(name string) string { return filepath.Join(s.Dir, fileName(name, s.Platform)) }

// Use returns a folder with all four binaries, and fetches what it lacks.
func (f *Fetcher) Use(ctx context.Context, selector Selector) (Set, error) {
	return f.use(ctx, selector, Names())
}

// UseWithScheduler is Use for a folder that also has kube-scheduler.
func (f *Fetcher) UseWithScheduler(ctx context.Context, selector Selector) (Set, error) {
	return f.use(ctx, selector, allNames())
}

func (f *Fetcher) use(ctx context.Context, selector Selector, names []string) (Set, error) {
	offline := f.InstalledOnly || selector.onDisk
	if offline && f.Force {
		return Set{}, errors.New("--force cannot be combined with --installed-only, ENVTEST_INSTALLED_ONLY or latest-on-disk")
	}
	if err := f.checkPlatform(); err != nil {
		return Set{}, err
	}
	v, err := f.choose(ctx, selector, names, offline)
	if err != nil {
		return Set{}, err
	}
	return f.useChosen(ctx, selector, v, names)
}

// useChosen falls back on an installed set that the selector also matches, so
// that a newer folder which cannot be completed does not spoil a warm store.
func (f *Fetcher) useChosen(ctx context.Context, selector Selector, v Version, names []string) (Set, error) {
	offline := f.InstalledOnly || selector.onDisk
	set, err := f.install(ctx, Release{Version: v, Platform: f.Platform}, names, offline)
	if err == nil || f.Force || selector.spec.CheckLatest && !offline || errors.Is(err, errChecksum) {
		return set, err
	}
	for _, other := range selector.filter(f.versionsOf(releasesIn(f.Store.shelves(), names))) {
		release := Release{Version: other, Platform: f.Platform}
		if dir, found := f.Store.find(ctx, release, names); found && supported(other) == nil {
			reason, _, _ := strings.Cut(err.Error(), "\n")
			f.Status.Say(fmt.Sprintf("using %s, because the store's %s cannot be completed (%s)", other, v, strings.TrimSuffix(reason, ":")))
			return Set{Release: release, Dir: dir}, nil
		}
	}
	return Set{}, err
}

func (f *Fetcher) install(ctx context.Context, release Release, names []string, offline bool) (Set, error) {
	if dir, found := f.Store.find(ctx, release, names); found && !f.Force {
		return Set{Release: release, Dir: dir}, nil
	}
	tx, err := f.Store.begin(ctx, release, f.Status)
	if err != nil {
		return Set{}, err
	}
	defer tx.end()
	if dir, found := f.Store.find(ctx, release, names); found && !f.Force {
		return Set{Release: release, Dir: dir}, nil
	}
	job, err := tx.newJob(release)
	if err != nil {
		return Set{}, err
	}
	if err := f.complete(ctx, job, names, offline); err != nil {
		return Set{}, err
	}
	return job.commit()
}

var platformWord = regexp.MustCompile(`^\w+$`)

func (f *Fetcher) checkPlatform() error {
	if !platformWord.MatchString(f.Platform.OS) || !platformWord.MatchString(f.Platform.Arch) {
		return fmt.Errorf("%q is not one platform; give --os and --arch values such as linux and amd64", f.Platform)
	}
	return nil
}

func (t *transaction) newJob(release Release) (job, error) {
	dir, err := t.stage()
	return job{release: release, dir: dir, tx: t}, err
}

func (j job) commit() (Set, error) {
	dir, err := j.tx.commit(j.dir, j.release)
	return Set{Release: j.release, Dir: dir}, err
}

// complete stages the named binaries: from the disk if it has them, and else
// each from the first source that does.
func (f *Fetcher) complete(ctx context.Context, job job, names []string, offline bool) error {
	if !f.Force {
		if err := f.reuse(ctx, job, names); err != nil {
			return writeError(err)
		}
	}
	var failed failures
	for _, src := range f.sources() {
		missing := job.missing(names)
		if len(missing) == 0 {
			break
		} else if offline {
			return forbidden("the store lacks a working "+describe(missing, job.release.Version, f.Platform), missing)
		}
		if fatal := failed.add(ctx, src, job.takeFrom(ctx, src, missing)); fatal != nil {
			return fatal
		}
	}
	if missing := job.missing(names); len(missing) > 0 {
		return failed.error(describe(missing, job.release.Version, f.Platform), missing[0])
	}
	return nil
}

// reuse copies rather than links, so that another tool's store stays as it was.
func (f *Fetcher) reuse(ctx context.Context, job job, names []string) error {
	for _, shelf := range slices.Concat(f.Store.shelves(), f.alsoShelves) {
		from := Set{Release: job.release, Dir: filepath.Join(shelf, job.release.folder())}
		for _, name := range job.missing(names) {
			if check(ctx, from.Dir, name, job.release) != nil {
				continue
			}
			if err := f.limits.copyBinary(from.Path(name), job.path(name)); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l limits) copyBinary(from, to string) error {
	file, err := os.Open(from)
	if err != nil {
		return err
	}
	defer file.Close()
	return l.writeFile(to, file)
}
