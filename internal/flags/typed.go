package flags

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

var flagName = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*$`)

// SetTyped sets flags that were typed as NAME=VALUE, or as NAME alone for a boolean, with or without
// dashes. A flag may be repeated. It replaces envtest's default for it, unless it is typed as NAME+=VALUE.
func SetTyped(args *envtest.Arguments, typed []string) error {
	seen := sets.New[string]()
	for _, text := range typed {
		name, value, hasValue := strings.Cut(text, "=")
		name = strings.ReplaceAll(strings.TrimLeft(strings.TrimSpace(name), "-"), "_", "-")
		name, adds := strings.CutSuffix(name, "+")
		if !flagName.MatchString(name) {
			return fmt.Errorf("%q is not a flag; give one as NAME=VALUE, such as feature-gates=InPlacePodVerticalScaling=true", text)
		}
		if !hasValue {
			value = "true"
		}
		if adds || seen.Has(name) {
			args.Append(name, value)
		} else {
			args.Set(name, value)
		}
		seen.Insert(name)
	}
	return nil
}

// Typed returns the caller's flags in the form that SetTyped takes, sorted.
func (g Given) Typed() []string {
	var typed []string
	args := append(g.Configured.AsStrings(nil), g.Legacy...)
	for i, arg := range args {
		text, isFlag := strings.CutPrefix(arg, "--")
		name, value, hasValue := strings.Cut(text, "=")
		switch {
		case hasValue:
		case i+1 < len(args) && !strings.HasPrefix(args[i+1], "-"):
			value = args[i+1]
		default:
			value = "true"
		}
		if g.appended(name) {
			name += "+"
		}
		// A template is part of envtest's own defaults.
		if isFlag && !strings.Contains(value, "{{") {
			typed = append(typed, name+"="+value)
		}
	}
	slices.Sort(typed)
	return typed
}

// appended reports whether the caller has added to a flag's default.
func (g Given) appended(name string) bool {
	const marker = "\x00"
	values := g.Configured.Get(name).Get([]string{marker})
	return len(values) > 1 && values[0] == marker
}

// Lacking returns the wanted flags that are not among those present. A list such as that of the
// feature gates is present if each of its items is.
func Lacking(wanted, present []string) []string {
	have := items(present...)
	return slices.DeleteFunc(slices.Clone(wanted), func(text string) bool {
		return !slices.ContainsFunc(items(text), func(item string) bool { return !slices.Contains(have, item) })
	})
}

// items splits each NAME=A,B into NAME=A and NAME=B.
func items(typed ...string) (items []string) {
	for _, text := range typed {
		name, list, _ := strings.Cut(text, "=")
		for item := range strings.SplitSeq(list, ",") {
			items = append(items, strings.TrimSuffix(name, "+")+"="+strings.TrimSpace(item))
		}
	}
	return items
}
