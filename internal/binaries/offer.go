package binaries

import (
	"context"
	"fmt"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/cachebug"
)

// An offer is a version that can be had, and what speaks against it.
type offer struct {
	Version
	// flawed is set if the API server's cache bug would harm the controllers.
	flawed bool
	// compiled is set if some of it has to be built.
	compiled bool
}

func (o offer) exists() bool { return o.Version != Version{} }

func (o offer) ideal() bool { return o.exists() && !o.flawed && !o.compiled }

// A survey asks the sources, in their order, for the best version that a selector matches.
type survey struct {
	*Fetcher
	selector Selector
	names    []string
	// canSettle is set if an installed version would do. No source's failure then leads to a long build.
	canSettle bool

	best   offer
	failed failures
}

// hasCacheBug reports whether a version has the bug, and the named binaries include controllers to suffer from it.
func hasCacheBug(v Version, names []string) bool {
	return slices.Contains(names, ControllerManager) && cachebug.Affects(v.Minor, v.Patch)
}

// improveOn starts from the local versions, and asks the sources only if none of those is ideal.
func (s *survey) improveOn(ctx context.Context, local []Version) error {
	for _, v := range local {
		s.consider(s.localOffer(ctx, v))
		if s.best.ideal() {
			return nil
		}
	}
	return s.run(ctx)
}

// findNewest asks the sources. A local version is taken if it is newer, or if it will do and no source has answered.
func (s *survey) findNewest(ctx context.Context, local []Version) error {
	if s.Force {
		local = nil
	}
	s.canSettle = len(local) > 0 && !s.selector.insists()
	if err := s.run(ctx); err != nil {
		return err
	}
	switch {
	case !s.best.exists() && !s.canSettle:
		return s.failed.error(fmt.Sprintf("a version that matches %s for %s", s.selector, s.Platform), s.names[0])
	case !s.best.exists():
		s.tell(s.failed)
		s.Status.Say(fmt.Sprintf("using %s, which is installed, because the newest version could not be looked up", local[0]))
		s.best = offer{Version: local[0]}
	case len(local) > 0 && newestFirst(local[0], s.best.Version) < 0:
		offered := s.best
		s.best = s.localOffer(ctx, local[0])
		s.consider(offered)
	}
	return nil
}

// localOffer judges a version on the disk. Its folder may be setup-envtest's, and so lack some binaries.
func (s *survey) localOffer(ctx context.Context, v Version) offer {
	o := offer{Version: v, flawed: hasCacheBug(v, s.names)}
	release := Release{Version: v, Platform: s.Platform}
	missing := slices.DeleteFunc(slices.Clone(s.names), func(name string) bool {
		return slices.Contains(releasesIn(slices.Concat(s.Store.shelves(), s.alsoShelves), []string{name}), release)
	})
	if len(missing) == 0 || !slices.Contains(s.sourceNames, buildSource{}.name()) {
		return o
	}
	for _, src := range s.sources() {
		if _, builds := src.(buildSource); builds {
			break
		}
		// If a source cannot be asked, fetching from it gives the reason.
		if prebuilt, _ := src.prebuilt(ctx, release, missing); prebuilt {
			return o
		}
	}
	o.compiled = true
	return o
}

// run stops at the first ideal offer. It returns only an error after which no other source may be tried.
func (s *survey) run(ctx context.Context) error {
	for _, src := range s.sources() {
		_, builds := src.(buildSource)
		if builds && !s.worthBuilding() {
			continue
		}
		s.tell(s.failed)
		err := s.ask(ctx, src)
		if fatal := s.failed.add(ctx, src, err); fatal != nil {
			return fatal
		}
		// Whoever lists build before another source wants the build.
		if s.best.ideal() || builds && err == nil {
			return nil
		}
	}
	return nil
}

func (s *survey) worthBuilding() bool {
	if s.best.exists() {
		return s.best.flawed
	}
	return !s.canSettle || len(s.failed.reasons) == 0
}

func (s *survey) ask(ctx context.Context, src source) error {
	listed, err := s.offered(ctx, src, s.selector)
	if err != nil {
		return err
	}
	for _, v := range listed {
		prebuilt, err := src.prebuilt(ctx, Release{Version: v, Platform: s.Platform}, s.names)
		s.consider(offer{Version: v, flawed: hasCacheBug(v, s.names), compiled: !prebuilt})
		if err != nil || s.best.ideal() {
			return err
		}
	}
	// envtest's index lists no patch without the bug, but the release host has them.
	for _, patch := range cachebug.FixedPatches(s.best.Minor) {
		fixed := s.best.Version
		fixed.Patch = patch
		if !s.best.flawed || !s.selector.matches(fixed) {
			continue
		}
		prebuilt, err := src.prebuilt(ctx, Release{Version: fixed, Platform: s.Platform}, s.names)
		if err != nil {
			return err
		}
		if prebuilt {
			s.best = offer{Version: fixed}
		}
	}
	return nil
}

// consider keeps the better offer, or the earlier of two that are as good. A right result counts
// for more than a quick one. Only a build is a reason to take another minor.
func (s *survey) consider(next offer) {
	avoidsBuild := s.best.compiled && !next.compiled
	var better bool
	switch {
	case !s.best.exists():
		better = true
	case next.Minor != s.best.Minor:
		better = avoidsBuild && !next.flawed && !s.selector.insists() && supported(next.Version) == nil
	case next.flawed != s.best.flawed:
		better = s.best.flawed
	default:
		better = avoidsBuild
	}
	if !better {
		return
	}
	if s.best.flawed && !next.flawed && next.compiled {
		s.Status.Say(fmt.Sprintf("choosing %s, because %s", next, cachebug.Warning(s.best.String())))
	}
	s.best = next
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
