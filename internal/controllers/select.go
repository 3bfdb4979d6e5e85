package controllers

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A List is a controller list as somebody typed it.
type List struct {
	// Origin names the field, flag or variable, for errors.
	Origin string
	Text   string
}

// A Selection is the set of controllers to run. The zero value is empty.
type Selection struct {
	// named tells, for each selected controller, whether it was asked for by
	// name and not through a preset or "*".
	named map[string]bool
}

// Select applies each list in turn, starting from the default preset.
func Select(catalog Catalog, lists ...List) (Selection, error) {
	s := Selection{named: map[string]bool{}}
	for _, list := range append([]List{{Text: "default"}}, lists...) {
		if err := s.apply(catalog, list); err != nil {
			return Selection{}, err
		}
	}
	return s, nil
}

// Preselect checks lists before there is a binary to ask for its catalog. It reports whether they
// are sure to select no controller, and returns an error only for what no binary could accept.
func Preselect(nodes bool, lists ...List) (none bool, err error) {
	selection, err := Select(KnownCatalog().WithNodes(nodes), lists...)
	var unknown *unknownError
	if errors.As(err, &unknown) && !unknown.typo {
		return false, nil
	}
	return selection.Empty(), err
}

func (s Selection) apply(catalog Catalog, list List) error {
	terms, err := parseTerms(list)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(terms, func(t term) bool { return t.sign == "" }) {
		clear(s.named)
	}
	for _, t := range terms {
		if t == (term{word: "none"}) {
			clear(s.named)
		}
		names, isGroup := catalog.group(t.word)
		if !isGroup {
			name, found := catalog.canonical(t.word)
			_, existsElsewhere := KnownCatalog().canonical(t.word)
			switch {
			case found:
				names = []string{name}
			case !existsElsewhere:
				return catalog.unknown(list.Origin, t.word)
			case t.sign != "-":
				return fmt.Errorf("%s: this version of kube-controller-manager has no controller %q; remove it, or use another Kubernetes version", list.Origin, t.word)
			}
		}
		for _, name := range names {
			if t.sign == "-" {
				delete(s.named, name)
			} else {
				s.named[name] = s.named[name] || !isGroup
			}
		}
	}
	return nil
}

// group expands a word that stands for any number of controllers.
func (c Catalog) group(word string) ([]string, bool) {
	switch word {
	case "none":
		return nil, true
	case "*", "all":
		return sets.List(c.names.Difference(c.offByDefault)), true
	}
	for _, preset := range c.Presets() {
		if preset.Name == word {
			return sets.List(c.names.Intersection(sets.New(preset.Controllers...))), true
		}
	}
	return nil, false
}

type term struct{ sign, word string }

// Words splits a list into words. Quotes count as separators, because CI settings and env files
// often leave them in values.
func Words(list string) []string {
	return strings.FieldsFunc(list, func(r rune) bool { return unicode.IsSpace(r) || strings.ContainsRune(`,;"'`, r) })
}

func parseTerms(list List) ([]term, error) {
	var terms []term
	sign := ""
	for _, word := range Words(strings.ToLower(list.Text)) {
		if sign == "" && (word[0] == '+' || word[0] == '-') {
			sign, word = word[:1], word[1:]
		}
		if word != "" {
			terms = append(terms, term{sign: sign, word: strings.ReplaceAll(word, "_", "-")})
			sign = ""
		}
	}
	if sign != "" {
		return nil, fmt.Errorf("%s: %q must be followed by a controller's name", list.Origin, sign)
	}
	return terms, nil
}

// Names returns the selected controllers, sorted.
func (s Selection) Names() []string { return sets.List(sets.KeySet(s.named)) }

// Empty reports whether nothing is selected.
func (s Selection) Empty() bool { return len(s.named) == 0 }

// Has reports whether a controller is selected.
func (s Selection) Has(name string) bool {
	_, selected := s.named[name]
	return selected
}

// Named reports whether a controller was asked for by name, so that it is an
// error if it cannot run.
func (s Selection) Named(name string) bool { return s.named[name] }

// WithinBasic reports whether the selection holds only controllers that every
// supported version has, so that there is no need to ask the binary.
func (s Selection) WithinBasic() bool {
	return sets.New(Basic()...).HasAll(s.Names()...)
}

// Without returns the selection less some controllers.
func (s Selection) Without(names []string) Selection {
	named := maps.Clone(s.named)
	maps.DeleteFunc(named, func(name string, _ bool) bool { return slices.Contains(names, name) })
	return Selection{named: named}
}

// Split divides the selection between the garbage collector's process and the other one. The
// storage-version migrator works only in the same process as the garbage collector.
func (s Selection) Split() (collector, others Selection) {
	collector, others = Selection{named: map[string]bool{}}, Selection{named: map[string]bool{}}
	for name, named := range s.named {
		if name == GarbageCollector || name == storageMigrator && s.Has(GarbageCollector) {
			collector.named[name] = named
		} else {
			others.named[name] = named
		}
	}
	return collector, others
}
