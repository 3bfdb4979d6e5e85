// Package flags turns settings into command lines. It does no I/O.
package flags

import (
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// Given is the flags that the caller gave a process.
type Given struct {
	// Configured is the result of the Configure method of envtest's APIServer or Etcd, or the like.
	Configured *envtest.Arguments
	// Legacy is envtest's deprecated Args field.
	Legacy []string
}

// Values returns the values of a flag, in order.
func (g Given) Values(name string) []string {
	values := slices.Clone(g.Configured.Get(name).Get(nil))
	for i, arg := range g.Legacy {
		if value, ok := strings.CutPrefix(arg, "--"+name+"="); ok {
			values = append(values, value)
		} else if arg == "--"+name && i+1 < len(g.Legacy) {
			values = append(values, g.Legacy[i+1])
		}
	}
	return values
}

// Value returns the value of a flag that takes one, or "".
func (g Given) Value(name string) string {
	values := g.Values(name)
	if len(values) == 0 {
		return ""
	}
	return values[len(values)-1]
}

// Decided reports whether the caller set, appended to or disabled any of the flags.
func (g Given) Decided(names ...string) bool {
	// Get returns the defaults that it is given unchanged only if nobody has touched the flag.
	probe := []string{"\x00"}
	return slices.ContainsFunc(names, func(name string) bool {
		return !slices.Equal(g.Configured.Get(name).Get(probe), probe) || len(g.Values(name)) > 0
	})
}

// Controllers returns the caller's --controllers flag as a list. The flag cannot be passed on as it
// is, because the controllers are split between two processes.
func (g Given) Controllers() controllers.List {
	const name = "controllers"
	var added, removed []string
	// The default "+none" is a marker that selects nothing. Get returns it along with the caller's
	// values only if the caller appended to the flag rather than set it.
	values := g.Configured.Get(name).Get([]string{"+none"})
	sign := ""
	for _, word := range controllers.Words(strings.Join(values, ",")) {
		switch {
		case word == "+none":
			sign = "+"
		case word[0] == '-':
			removed = append(removed, word)
		default:
			added = append(added, sign+strings.TrimPrefix(word, "+"))
		}
	}
	// In kube-controller-manager's flag, a removal overrides "*" in any position, so
	// the removals go last.
	return controllers.List{Origin: "the --controllers flag", Text: strings.Join(append(added, removed...), ",")}
}

var legacyName = regexp.MustCompile(`--([\w-]+)=`)

// LegacyNames returns the flags that envtest moves from the deprecated Args into Configure.
func (g Given) LegacyNames() (names []string) {
	for _, match := range legacyName.FindAllStringSubmatch(strings.Join(g.Legacy, " "), -1) {
		names = append(names, match[1])
	}
	return names
}
