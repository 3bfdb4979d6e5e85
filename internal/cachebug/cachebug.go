// Package cachebug knows which API servers lose objects from their cache.
//
// If an object is written while its conversion webhook is down, such a server drops it from the
// cache for good. Lists then omit it, so the garbage collector and the namespace controller miss it.
package cachebug

import (
	"fmt"

	"k8s.io/apimachinery/pkg/util/version"
)

// fixed has, for each affected minor of Kubernetes 1, the first and the last patch without the bug.
// Both minors are past their end of life.
var fixed = map[int]struct{ first, last int }{
	31: {first: 8, last: 14},
	32: {first: 4, last: 13},
}

// Affects reports whether Kubernetes 1.minor.patch has the bug.
func Affects(minor, patch int) bool { return patch < fixed[minor].first }

// FixedPatches returns the patches of an affected minor that are free of the bug, newest first.
func FixedPatches(minor int) (patches []int) {
	span, affected := fixed[minor]
	for patch := span.last; affected && patch >= span.first; patch-- {
		patches = append(patches, patch)
	}
	return patches
}

// Warning describes the bug and its cure, or returns "" for a version that does not have it.
func Warning(serverVersion string) string {
	v, err := version.ParseSemantic(serverVersion)
	if err != nil || !Affects(int(v.Minor()), int(v.Patch())) {
		return ""
	}
	return fmt.Sprintf("the API server of Kubernetes %s has a cache bug that can hide an object from the controllers for good, "+
		"if it is written while its conversion webhook is down; use 1.%d.%d or later", v, v.Minor(), fixed[int(v.Minor())].first)
}
