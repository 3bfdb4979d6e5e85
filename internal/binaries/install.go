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

// A Set is a version folder: it holds the binaries of one release.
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
	if f.offline(selector) && f.Force {
		return Set{}, errors.New("--force cannot be combined with --installed-only, ENVTEST_INSTALLED_ONLY or latest-on-disk")
	}
	if err := f.checkPlatform(); err != nil {
		return Set{}, err
	}
	v, err := f.choose(ctx, selector, names)
	if err != nil {
		return Set{}, err
	}
	return f.useChosen(ctx, selector, v, names)
}

// useChosen installs the chosen version. If that fails, it takes another that the
// selector matches: one that is installed, or else one that this Go can build.
func (f *Fetcher) useChosen(ctx context.Context, selector Selector, v Version, names []string) (Set, error) {
	offline := f.offline(selector)
	set, err := f.install(ctx, Release{Version: v, Platform: f.Platform}, names, offline)
	if _, exact := selector.exact(); err == nil || exact || selector.insists() && !offline || errors.Is(err, errChecksum) || ctx.Err() != nil {
		return set, err
	}
	var noSource noSourceError
	errors.As(err, &noSource)
	for _, other := range selector.filter(f.versionsOf(releasesIn(f.Store.shelves(), names))) {
		release := Release{Version: other, Platform: f.Platform}
		if dir, found := f.Store.find(ctx, release, names); found && !f.Force && supported(other) == nil {
			f.tell(noSource.failures)
			reason, _, _ := strings.Cut(err.Error(), "\n")
			f.Status.Say(fmt.Sprintf("using %s, which is installed, because %s cannot be completed:\n  %s", other, v, strings.TrimRight(reason, ":,")))
			return Set{Release: release, Dir: dir}, nil
		}
	}
	if noSource.goTooOld {
		if older, found := newestBuildable(ctx, f.firstOffers(ctx, selector)); found && older != v {
			f.tell(noSource.failures)
			f.Status.Say(fmt.Sprintf("using %s, the newest version that this Go can build", older))
			return f.install(ctx, Release{Version: older, Platform: f.Platform}, names, offline)
		}
	}
	return Set{}, err
}

// firstOffers returns the matching versions of the first source that has any, newest first.
func (f *Fetcher) firstOffers(ctx context.Context, selector Selector) []Version {
	for _, src := range f.sources() {
		if offered, err := f.offered(ctx, src, selector); err == nil {
			return offered
		}
	}
	return nil
}

func (f *Fetcher) install(ctx context.Context, release Release, names []string, offline bool) (Set, error) {
	if dir, found := f.Store.find(ctx, release, names); found && !f.Force {
		return Set{Release: release, Dir: dir}, nil
	}
	// Copying some of the binaries would be in vain, since the others may not be fetched.
	if offline {
		missing := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return f.onDisk(ctx, release, name) != "" })
		if len(missing) > 0 {
			return Set{}, lacking(release, missing)
		}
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
	var (
		failed   failures
		withEtcd source
	)
	for _, src := range f.sources() {
		missing := job.missing(names)
		if len(missing) == 0 {
			break
		} else if offline {
			return lacking(job.release, missing)
		}
		f.tell(failed)
		err := job.takeFrom(ctx, src, missing)
		if errors.As(err, &postponedError{}) {
			withEtcd = src
		}
		fatal := failed.add(ctx, src, err)
		if onlyEtcd := []string{Etcd}; fatal == nil && withEtcd != nil && slices.Equal(job.missing(names), onlyEtcd) {
			fatal, withEtcd = failed.add(ctx, withEtcd, job.takeFrom(ctx, withEtcd, onlyEtcd)), nil
		}
		if fatal != nil {
			return fatal
		}
	}
	if missing := job.missing(names); len(missing) > 0 {
		return failed.error(describe(missing, job.release.Version, f.Platform), missing[0])
	}
	return nil
}

func lacking(release Release, missing []string) error {
	return forbidden("the store lacks a working "+describe(missing, release.Version, release.Platform), missing)
}

// onDisk returns the path of a working binary of the release, in this store or another tool's, or "".
func (f *Fetcher) onDisk(ctx context.Context, release Release, name string) string {
	for _, shelf := range slices.Concat(f.Store.shelves(), f.alsoShelves) {
		if set := (Set{Release: release, Dir: filepath.Join(shelf, release.folder())}); check(ctx, set.Dir, name, release) == nil {
			return set.Path(name)
		}
	}
	return ""
}

// reuse stages the binaries that are on the disk. It makes copies and not links, so
// that neither store is affected by what happens to the other.
func (f *Fetcher) reuse(ctx context.Context, job job, names []string) error {
	for _, name := range job.missing(names) {
		if from := f.onDisk(ctx, job.release, name); from != "" {
			if err := f.limits.copyBinary(from, job.path(name)); err != nil {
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
