package binaries

import (
	"context"
	"fmt"
	"slices"
)

// offline reports whether fetching is forbidden.
func (f *Fetcher) offline(selector Selector) bool { return f.InstalledOnly || selector.onDisk }

// choose picks one version: the newest installed, unless the selector asks for the newest on offer.
func (f *Fetcher) choose(ctx context.Context, selector Selector, names []string) (Version, error) {
	if v, ok := selector.exact(); ok {
		return v, nil
	}
	offline := f.offline(selector)
	local := f.local(selector, names, offline)
	switch {
	case len(local) > 0 && (offline || !selector.spec.CheckLatest):
		return local[0], nil
	case offline && selector.isAny():
		return Version{}, forbidden(fmt.Sprintf("no version from 1.%d on is installed for %s", oldestMinor, f.Platform), names)
	case offline:
		return Version{}, forbidden(fmt.Sprintf("no version that matches %s is installed for %s", selector, f.Platform), names)
	case f.Store.unusable() != nil:
		return Version{}, f.Store.unusable()
	case f.Force:
		local = nil
	}
	canSettle := len(local) > 0 && !selector.insists()
	offered, failed, err := f.firstOffer(ctx, selector, canSettle)
	switch {
	case err != nil:
		return Version{}, err
	case len(offered) > 0:
		return selector.filter(append(offered, local...))[0], nil
	case canSettle:
		f.tell(failed)
		f.Status.Say(fmt.Sprintf("using %s, which is installed, because the newest version could not be looked up", local[0]))
		return local[0], nil
	}
	return Version{}, failed.error(fmt.Sprintf("a version that matches %s for %s", selector, f.Platform), names[0])
}

// firstOffer returns the matching versions of the first source that has any, newest first.
// With canSettle, an installed version would do, so no other source's failure leads to a long build.
func (f *Fetcher) firstOffer(ctx context.Context, selector Selector, canSettle bool) (_ []Version, failed failures, _ error) {
	for _, src := range f.sources() {
		if _, isBuild := src.(buildSource); isBuild && canSettle && len(failed.reasons) > 0 {
			continue
		}
		f.tell(failed)
		offered, err := f.offered(ctx, src, selector)
		if err == nil {
			return offered, failed, nil
		}
		if fatal := failed.add(ctx, src, err); fatal != nil {
			return nil, failed, fatal
		}
	}
	return nil, failed, nil
}

// local returns the matching versions on the disk, newest first. If no version is named, a
// complete folder is preferred to a newer, incomplete one, because it needs no network.
func (f *Fetcher) local(selector Selector, names []string, offline bool) []Version {
	complete, begun := releasesIn(f.Store.shelves(), names), releasesIn(f.Store.shelves(), envtestNames())
	tiers := [][]Release{complete, begun, releasesIn(f.alsoShelves, envtestNames())}
	if !offline && !selector.isAny() {
		tiers[0] = f.Store.installed(names)
	}
	for _, releases := range tiers {
		local := slices.DeleteFunc(selector.filter(f.versionsOf(releases)), func(v Version) bool {
			// An unsupported version is used only if the user asks for it.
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
