package flags

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/envtest"
)

var flagName = regexp.MustCompile(`^[a-z0-9][a-z0-9-]*$`)

// SetTyped sets flags that were typed as NAME=VALUE, or as NAME alone for a boolean, with or
// without dashes. A flag replaces envtest's default for it, and may be repeated.
func SetTyped(args *envtest.Arguments, typed []string) error {
	values := map[string][]string{}
	for _, text := range typed {
		name, value, hasValue := strings.Cut(text, "=")
		name = strings.ReplaceAll(strings.TrimLeft(strings.TrimSpace(name), "-"), "_", "-")
		if !flagName.MatchString(name) {
			return fmt.Errorf("%q is not a flag; give one as NAME=VALUE, such as feature-gates=InPlacePodVerticalScaling=true", text)
		}
		if !hasValue {
			value = "true"
		}
		values[name] = append(values[name], value)
		args.Set(name, values[name]...)
	}
	return nil
}

// Typed returns the caller's flags in the form that SetTyped takes, sorted.
func (g Given) Typed() []string {
	var typed []string
	for _, arg := range slices.Concat(g.Configured.AsStrings(nil), g.Legacy) {
		text, isFlag := strings.CutPrefix(arg, "--")
		if !strings.Contains(text, "=") {
			text += "=true"
		}
		// A template is part of envtest's own defaults.
		if isFlag && !strings.Contains(text, "{{") {
			typed = append(typed, text)
		}
	}
	slices.Sort(typed)
	return typed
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
			items = append(items, name+"="+strings.TrimSpace(item))
		}
	}
	return items
}
