package outcome

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

var (
	rulePattern = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9]*)((\.[^.\[\]\s"']+|\["([^"\\]|\\.)*"\]|\[[^\]]*\])*)$`)
	// anyItemPattern matches the ways in which people write an index that stands for every item.
	anyItemPattern = regexp.MustCompile(`\[(\*|\d*)\]`)
	itemPattern    = regexp.MustCompile(`\[([^"\]][^\]]*)?\]`)
	brackets       = strings.NewReplacer(`["`, ".", `"]`, "", `['`, ".", `']`, "", "[", ".", "]", "")
)

// An Ignore names what may differ: a kind, or a field of a kind with all that is in it.
type Ignore struct {
	Kind string
	// path is "" for the whole kind. It has dots in place of brackets, since people write both.
	path string
}

// Ignores are all those of one scenario.
type Ignores []Ignore

// ParseIgnores parses texts such as "Secret" and "Database.status.conditions[Ready].message".
func ParseIgnores(texts []string) (all Ignores, _ error) {
	for _, text := range texts {
		parts := rulePattern.FindStringSubmatch(strings.TrimSpace(text))
		if parts == nil {
			return nil, fmt.Errorf(`cannot ignore %q; give a kind, such as "Secret", or a kind and a field, such as "Database.status.lastError"`, text)
		}
		all = append(all, Ignore{Kind: parts[1], path: dotted(parts[2])})
	}
	return all, nil
}

func dotted(path string) string {
	return strings.TrimPrefix(brackets.Replace(anyItemPattern.ReplaceAllString(path, "")), ".")
}

// Kind reports whether a whole kind is ignored.
func (all Ignores) Kind(kind schema.GroupKind) bool {
	return slices.Contains(all, Ignore{Kind: kind.Kind})
}

// Apply returns the objects without what is ignored.
func (all Ignores) Apply(objects []Object) (kept []Object) {
	for _, object := range objects {
		if !all.Kind(object.Kind) {
			object.Fields = slices.DeleteFunc(slices.Clone(object.Fields), func(f Field) bool { return all.field(object.Kind, f.Path) })
			kept = append(kept, object)
		}
	}
	return kept
}

// field also accepts a rule that leaves out which item of a list it means.
func (all Ignores) field(kind schema.GroupKind, path string) bool {
	return slices.ContainsFunc(all, func(i Ignore) bool {
		return i.Kind == kind.Kind && (Within(dotted(path), i.path) || Within(dotted(itemPattern.ReplaceAllString(path, "")), i.path))
	})
}
