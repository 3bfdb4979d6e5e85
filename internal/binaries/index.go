package binaries

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"sigs.k8s.io/yaml"
)

// An index tells where each release's envtest archive is.
type index map[Release]indexEntry

type indexEntry struct {
	// Hash is the archive's SHA-512, in hex.
	Hash     string `json:"hash"`
	SelfLink string `json:"selfLink"`
}

// parseIndex skips entries that it does not know, as setup-envtest does.
func parseIndex(content []byte) (index, error) {
	var document struct {
		Releases map[string]map[string]indexEntry `json:"releases"`
	}
	if err := yaml.Unmarshal(content, &document); err != nil {
		return nil, fmt.Errorf("not an envtest index: %w", err)
	}
	parsed := index{}
	for _, archives := range document.Releases {
		for name, entry := range archives {
			name, hasPrefix := strings.CutPrefix(name, "envtest-v")
			name, hasSuffix := strings.CutSuffix(name, ".tar.gz")
			if release, ok := parseRelease(name); ok && hasPrefix && hasSuffix {
				parsed[release] = entry
			}
		}
	}
	if len(parsed) == 0 {
		return nil, errors.New("not an envtest index: it lists no releases")
	}
	return parsed, nil
}

// nearest returns the listed release of the same platform whose version is closest. Of two as close, it takes the newer.
func (i index) nearest(wanted Release) (Release, bool) {
	if _, listed := i[wanted]; listed {
		return wanted, true
	}
	candidates := slices.DeleteFunc(sortReleases(slices.Collect(maps.Keys(i))), func(r Release) bool { return r.Platform != wanted.Platform })
	if len(candidates) == 0 {
		return Release{}, false
	}
	position := func(v Version) int { return (v.Major*1000+v.Minor)*1000 + v.Patch }
	distance := func(r Release) int {
		difference := position(r.Version) - position(wanted.Version)
		return max(difference, -difference)
	}
	return slices.MinFunc(candidates, func(a, b Release) int { return cmp.Compare(distance(a), distance(b)) }), true
}
