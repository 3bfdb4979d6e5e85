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
	// Configured is what Configure returned.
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
	// Only an untouched flag hands its defaults back as they are.
	probe := []string{"\x00"}
	return slices.ContainsFunc(names, func(name string) bool {
		return !slices.Equal(g.Configured.Get(name).Get(probe), probe) || len(g.Values(name)) > 0
	})
}

// Controllers returns a --controllers flag of the caller's as a list. The flag
// cannot be passed on as it is, because two processes share the controllers.
func (g Given) Controllers() controllers.List {
	const name = "controllers"
	var added, removed []string
	// "+none" changes nothing, and comes back only if the caller appended.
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
	// In that flag, a removal beats "*" wherever it stands.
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
