package binaries

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/version"
	"sigs.k8s.io/controller-runtime/tools/setup-envtest/versions"
)

// Platform is an operating system and an architecture.
type Platform = versions.Platform

// A Version is one release of Kubernetes.
type Version struct {
	versions.Concrete
	// Pre is the pre-release, such as "rc.1". Only an exact selector matches one.
	Pre string
}

// hugeNumber matches what must be kept from setup-envtest's parser, which panics on an overflow.
var hugeNumber = regexp.MustCompile(`\d{10}`)

func parseVersion(s string) (Version, bool) {
	v, err := version.ParseSemantic(s)
	if err != nil || hugeNumber.MatchString(v.WithBuildMetadata("").WithPreRelease("").String()) {
		return Version{}, false
	}
	return Version{Concrete: versions.Concrete{Major: int(v.Major()), Minor: int(v.Minor()), Patch: int(v.Patch())}, Pre: v.PreRelease()}, true
}

func (v Version) String() string {
	if v.Pre == "" {
		return v.Concrete.String()
	}
	return v.Concrete.String() + "-" + v.Pre
}

// series selects every release of v's minor.
func (v Version) series() Selector {
	return Selector{spec: versions.Spec{Selector: versions.PatchSelector{Major: v.Major, Minor: v.Minor, Patch: versions.AnyPoint}}}
}

func newestFirst(a, b Version) int {
	return cmp.Or(cmp.Compare(b.Major, a.Major), cmp.Compare(b.Minor, a.Minor), cmp.Compare(b.Patch, a.Patch), cmp.Compare(a.Pre, b.Pre))
}

// A Selector chooses among versions, as setup-envtest's do.
type Selector struct {
	spec   versions.Spec
	pre    string
	onDisk bool
	// lenient lets a selector of the newest on offer take an older version, if the newest cannot be had.
	lenient bool
}

// NewestIfPossible selects the newest version on offer. If that cannot be had, as without
// a network, an older one will do.
func NewestIfPossible() Selector { return Selector{spec: versions.LatestVersion, lenient: true} }

// insists reports whether only the newest version on offer will do.
func (s Selector) insists() bool { return s.spec.CheckLatest && !s.lenient }

// ParseSelector reads a selector. The empty one matches any version, and is
// content with the newest that is installed.
func ParseSelector(text string) (Selector, error) {
	expr := strings.ToLower(strings.TrimSpace(text))
	switch expr {
	case "":
		return Selector{spec: versions.AnyVersion}, nil
	case "latest":
		return Selector{spec: versions.LatestVersion}, nil
	case "latest-on-disk":
		return Selector{spec: versions.AnyVersion, onDisk: true}, nil
	}
	if v, ok := parseVersion(expr); ok {
		return Selector{spec: versions.Spec{Selector: v.Concrete}, pre: v.Pre}, nil
	}
	number := strings.TrimLeft(expr, "<=~")
	expr = strings.TrimSuffix(expr, number) + strings.TrimPrefix(number, "v")
	if !hugeNumber.MatchString(expr) {
		if spec, err := versions.FromExpr(expr); err == nil {
			return Selector{spec: spec}, nil
		}
	}
	return Selector{}, fmt.Errorf("%q is not a version; use a form such as 1.34, 1.34.1, 1.34.x, ~1.34.1, <1.34, 1.34.x!, latest or latest-on-disk", text)
}

func (s Selector) String() string {
	if v, ok := s.exact(); ok {
		return v.String()
	}
	if s.isAny() {
		return "latest"
	}
	return s.spec.String()
}

func (s Selector) exact() (Version, bool) {
	concrete := s.spec.AsConcrete()
	if concrete == nil {
		return Version{}, false
	}
	return Version{Concrete: *concrete, Pre: s.pre}, true
}

func (s Selector) isAny() bool { return s.spec.Selector == versions.AnySelector{} }

func (s Selector) matches(v Version) bool { return v.Pre == s.pre && s.spec.Matches(v.Concrete) }

// filter returns the versions that match, newest first.
func (s Selector) filter(candidates []Version) []Version {
	matching := slices.DeleteFunc(slices.Clone(candidates), func(v Version) bool { return !s.matches(v) })
	slices.SortFunc(matching, newestFirst)
	return slices.Compact(matching)
}

// A Release is a version for one platform.
type Release struct {
	Version  Version
	Platform Platform
}

var releaseName = regexp.MustCompile(`^(\d[\w.-]*)-(\w+)-(\w+)$`)

// parseRelease reads the name of a version folder.
func parseRelease(name string) (Release, bool) {
	match := releaseName.FindStringSubmatch(name)
	if match == nil {
		return Release{}, false
	}
	v, ok := parseVersion(match[1])
	return Release{Version: v, Platform: Platform{OS: match[2], Arch: match[3]}}, ok
}

// folder returns the name of the release's folder, which is setup-envtest's.
func (r Release) folder() string {
	return r.Version.String() + "-" + r.Platform.OS + "-" + r.Platform.Arch
}

func sortReleases(releases []Release) []Release {
	slices.SortFunc(releases, func(a, b Release) int {
		return cmp.Or(newestFirst(a.Version, b.Version), cmp.Compare(a.Platform.String(), b.Platform.String()))
	})
	return slices.Compact(releases)
}
