package binaries

import (
	"context"
	"fmt"
	"slices"
)

// choose settles on one version: the newest installed, unless the selector asks
// for the newest on offer. The first source with a match decides what is on offer.
func (f *Fetcher) choose(ctx context.Context, selector Selector, names []string, offline bool) (Version, error) {
	if v, ok := selector.exact(); ok {
		return v, nil
	}
	local := f.local(selector, names, offline)
	switch {
	case len(local) > 0 && (offline || !selector.spec.CheckLatest):
		return local[0], nil
	case offline && selector.isAny():
		return Version{}, forbidden(fmt.Sprintf("no version from 1.%d on is installed for %s", oldestMinor, f.Platform), names)
	case offline:
		return Version{}, forbidden(fmt.Sprintf("no version that matches %s is installed for %s", selector, f.Platform), names)
	case f.Store.err != nil:
		return Version{}, f.Store.err
	case f.Force:
		local = nil
	}
	var failed failures
	for _, src := range f.sources() {
		offered, err := f.offered(ctx, src, selector)
		if err == nil {
			return selector.filter(append(offered, local...))[0], nil
		}
		if fatal := failed.add(ctx, src, err); fatal != nil {
			return Version{}, fatal
		}
	}
	return Version{}, failed.error(fmt.Sprintf("a version that matches %s for %s", selector, f.Platform), names[0])
}

// local returns the matching versions on the disk, newest first. A complete folder
// needs no network, so with nothing asked for it beats a newer one that is not.
func (f *Fetcher) local(selector Selector, names []string, offline bool) []Version {
	complete, begun := releasesIn(f.Store.shelves(), names), releasesIn(f.Store.shelves(), envtestNames())
	tiers := [][]Release{complete, begun, releasesIn(f.alsoShelves, envtestNames())}
	if !offline && !selector.isAny() {
		tiers[0] = f.Store.installed(names)
	}
	for _, releases := range tiers {
		local := slices.DeleteFunc(selector.filter(f.versionsOf(releases)), func(v Version) bool {
			// An old folder that was left lying about is nobody's choice.
			return selector.isAny() && !selector.onDisk && supported(v) != nil
		})
		if len(local) > 0 {
			return local
		}
	}
	return nil
}

// offered returns at least one matching version, newest first, or an error.
func (f *Fetcher) offered(ctx context.Context, src source, selector Selector) ([]Version, error) {
	releases, err := src.offers(ctx, f.Platform)
	if err != nil {
		return nil, err
	}
	matching := selector.filter(f.versionsOf(releases))
	if len(matching) == 0 {
		return nil, fmt.Errorf("offers no version that matches %s", selector)
	}
	return matching, nil
}

func (f *Fetcher) versionsOf(releases []Release) []Version {
	var versions []Version
	for _, release := range releases {
		if release.Platform == f.Platform {
			versions = append(versions, release.Version)
		}
	}
	return versions
}

func forbidden(lack string, names []string) error {
	command := "kcmenv use VERSION"
	if slices.Contains(names, Scheduler) {
		command = "KCM_NODES=1 " + command
	}
	return fmt.Errorf("%s, and ENVTEST_INSTALLED_ONLY, --installed-only or latest-on-disk forbids fetching; run %q without them first, on the same store", lack, command)
}
