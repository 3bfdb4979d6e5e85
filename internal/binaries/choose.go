package binaries

import (
	"context"
	"fmt"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/cachebug"
)

// offline reports whether fetching is forbidden.
func (f *Fetcher) offline(selector Selector) bool { return f.InstalledOnly || selector.onDisk }

// choose picks one version: the newest installed, unless the selector asks for the newest on offer
// or the installed one has the cache bug.
func (f *Fetcher) choose(ctx context.Context, selector Selector, names []string) (Version, error) {
	if v, ok := selector.exact(); ok {
		return v, nil
	}
	offline := f.offline(selector)
	local := f.local(selector, names, offline)
	suffices := len(local) > 0 && (offline || !selector.spec.CheckLatest)
	mayFetch := !offline && f.Store.unusable() == nil
	switch {
	case suffices && (!mayFetch || !hasCacheBug(local[0], names)):
		return local[0], nil
	case offline && selector.isAny():
		return Version{}, forbidden(fmt.Sprintf("no version from 1.%d on is installed for %s", oldestMinor, f.Platform), names)
	case offline:
		return Version{}, forbidden(fmt.Sprintf("no version that matches %s is installed for %s", selector, f.Platform), names)
	case !mayFetch:
		return Version{}, f.Store.unusable()
	}

	s := survey{Fetcher: f, selector: selector, names: names}
	if suffices {
		s.best = offer{Version: local[0], flawed: true}
	}
	if f.Force {
		local = nil
	}
	s.canSettle = len(local) > 0 && !selector.insists()
	if err := s.run(ctx); err != nil {
		return Version{}, err
	}
	switch {
	case s.best.exists():
		chosen := selector.filter(append(local, s.best.Version))[0]
		if hasCacheBug(chosen, names) {
			f.tell(s.failed)
			f.Status.Say(fmt.Sprintf("using %s for lack of a later patch, although %s", chosen, cachebug.Warning(chosen.String())))
		}
		return chosen, nil
	case s.canSettle:
		f.tell(s.failed)
		f.Status.Say(fmt.Sprintf("using %s, which is installed, because the newest version could not be looked up", local[0]))
		return local[0], nil
	}
	return Version{}, s.failed.error(fmt.Sprintf("a version that matches %s for %s", selector, f.Platform), names[0])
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
