package binaries

import (
	"context"
	"fmt"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/cachebug"
)

// offline reports whether fetching is forbidden.
func (f *Fetcher) offline(selector Selector) bool { return f.InstalledOnly || selector.onDisk }

// choose picks one version. What is installed will do, unless the selector asks for the newest on
// offer, or something speaks against it.
func (f *Fetcher) choose(ctx context.Context, selector Selector, names []string) (Version, error) {
	if v, ok := selector.exact(); ok {
		return v, nil
	}
	offline := f.offline(selector)
	local := f.local(selector, names, offline)
	suffices := len(local) > 0 && (offline || !selector.spec.CheckLatest)
	mayFetch := !offline && f.Store.unusable() == nil
	switch {
	case suffices && !mayFetch:
		return local[0], nil
	case offline && selector.isAny():
		return Version{}, forbidden(fmt.Sprintf("no version from 1.%d on is installed for %s", oldestMinor, f.Platform), names)
	case offline:
		return Version{}, forbidden(fmt.Sprintf("no version that matches %s is installed for %s", selector, f.Platform), names)
	case !mayFetch:
		return Version{}, f.Store.unusable()
	}

	s := survey{Fetcher: f, selector: selector, names: names}
	var err error
	if suffices {
		err = s.improveOn(ctx, local)
	} else {
		err = s.findNewest(ctx, local)
	}
	if err != nil {
		return Version{}, err
	}
	if s.best.flawed {
		f.tell(s.failed)
		f.Status.Say(fmt.Sprintf("using %s for lack of a later patch, although %s", s.best, cachebug.Warning(s.best.String())))
	}
	return s.best.Version, nil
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

func (f *Fetcher) versionsOf(releases []Release) []Version {
	var versions []Version
	for _, release := range releases {
		if release.Platform == f.Platform {
			versions = append(versions, release.Version)
		}
	}
	return versions
}
