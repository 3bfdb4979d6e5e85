package binaries

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
)

// Installed lists the matching releases that are complete, or that setup-envtest made, newest
// first. For Installed, Available and Remove, the Fetcher's platform may hold wildcards.
func (f *Fetcher) Installed(selector Selector) ([]Release, error) {
	return f.stored(selector, f.Store.installed(Names())), f.Store.unusable()
}

// Available lists the matching releases of the first source that has any,
// which is where Use would choose from.
func (f *Fetcher) Available(ctx context.Context, selector Selector) ([]Release, error) {
	if f.InstalledOnly || selector.onDisk {
		return nil, nil
	}
	failed, answered := failures{}, false
	for _, src := range f.sources() {
		// Every release of Kubernetes can be built, so that long list is shown only if no other source has answered.
		if _, isBuild := src.(buildSource); isBuild && answered {
			continue
		}
		f.tell(failed)
		releases, err := src.offers(ctx, f.Platform)
		if fatal := failed.add(ctx, src, err); fatal != nil {
			return nil, fatal
		}
		answered = answered || err == nil
		if releases = f.matching(selector, releases); len(releases) > 0 {
			return releases, nil
		}
	}
	if !answered {
		return nil, failed.error("a list of versions", ControllerManager)
	}
	return nil, nil
}

// Remove deletes the store's matching folders, complete or not, and lists them.
// A folder that cannot be removed does not stop the removal of the others.
func (f *Fetcher) Remove(ctx context.Context, selector Selector) (removed []Release, _ error) {
	failure := f.Store.unusable()
	for _, store := range f.Store.places() {
		store.sweep("")
		for _, release := range f.stored(selector, releasesIn(store.shelves(), nil)) {
			tx, err := store.begin(ctx, release, f.Status)
			if err == nil {
				err = tx.remove(release)
				tx.end()
			}
			if failure = cmp.Or(failure, err); err == nil {
				removed = append(removed, release)
			}
		}
	}
	return sortReleases(removed), failure
}

// stored filters the store's releases. A range matches pre-releases too, so that list and cleanup miss none.
func (f *Fetcher) stored(selector Selector, releases []Release) []Release {
	_, exact := selector.exact()
	return slices.DeleteFunc(releases, func(r Release) bool {
		return !selector.spec.Matches(r.Version.Concrete) || exact && !selector.matches(r.Version) || !f.Platform.Matches(r.Platform)
	})
}

func (f *Fetcher) matching(selector Selector, releases []Release) []Release {
	return sortReleases(slices.DeleteFunc(slices.Clone(releases), func(r Release) bool {
		return !selector.matches(r.Version) || !f.Platform.Matches(r.Platform)
	}))
}

// Describe returns the version and platform that a folder's name gives, or
// wildcards, and whether the folder has envtest's three binaries.
func Describe(dir string) (version, platform string, usable bool) {
	if release, ok := parseRelease(filepath.Base(dir)); ok {
		return release.Version.String(), release.Platform.String(), hasFiles(dir, envtestNames(), release.Platform)
	}
	return "*", "*/*", hasFiles(dir, envtestNames(), Native())
}
