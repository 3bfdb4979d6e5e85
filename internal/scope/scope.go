// Package scope knows which test each namespace belongs to, and so which part of a cluster is that
// test's business.
package scope

import (
	"cmp"
	"regexp"
	"strings"
)

// A Test is a Go test, a Ginkgo spec, or whatever else has the methods of one.
type Test struct {
	Name string
	// Alone is set if no other test of this process runs at the same time, as in Ginkgo.
	Alone bool
	// Custom is set if it is neither a Go test nor a spec, but a T that the user wrote, as for a TestMain.
	Custom bool
}

// suiteName matches the names that people give a T for TestMain.
var suiteName = regexp.MustCompile(`(?i)^(TestMain|main|suite|)$`)

// Contains reports whether other is this test, or one of its subtests. A suite contains every test.
func (t Test) Contains(other Test) bool {
	return t.Custom && suiteName.MatchString(t.Name) || t.Name == other.Name || strings.HasPrefix(other.Name, t.Name+"/")
}

func (t Test) related(other Test) bool {
	return t.Alone || other.Alone || t.Contains(other) || other.Contains(t)
}

// Home returns the namespace that an object counts as being in. That is its name if it is
// cluster-scoped, so that a Namespace, and anything named after one, goes with that namespace.
func Home(namespace, name string) string { return cmp.Or(namespace, name) }

// A Func reports whether a scope includes a [Home]. It may make a request, so hold no lock to call it.
type Func func(home string) bool
