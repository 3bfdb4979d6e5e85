package outcome

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"
)

// A family is the objects of one run whose names are the same, apart from generated words.
type family struct {
	kind schema.GroupKind
	// label names them in a report.
	label string
	census
	values values
}

type census struct{ left, created, deleted int }

// families holds them by kind and blurred name.
type families map[string]family

func (v Vocabulary) familiesOf(o Outcome) families {
	all, generated := families{}, v.generated(o)
	for _, object := range o.Objects {
		name := v.Blur(o.Masks, object.Name)
		key := fmt.Sprint(object.Kind, " ", v.Blur(o.Masks, object.Namespace), "/", name)
		f, known := all[key]
		if !known {
			f = family{kind: object.Kind, label: o.Masks.Describe(object.Kind.Kind, object.Namespace, object.Name), values: values{}}
		} else if strings.Contains(name, "*") {
			f.label = o.Masks.Describe(object.Kind.Kind, object.Namespace, name)
		}
		f.count(object)
		for _, field := range object.Fields {
			path := v.Blur(o.Masks, field.Path)
			f.values[path] = append(f.values[path], value{Field: field, masked: blur(o.Masks.Apply(field.Text), generated.Has)})
		}
		all[key] = f
	}
	return all
}

func (c *census) count(object Object) {
	if object.Created {
		c.created++
	}
	if object.Deleted {
		c.deleted++
	}
	if object.Created && !object.Deleted {
		c.left++
	}
}

// sameObjects reports whether two runs have made and deleted the same objects.
func (all families) sameObjects(other families) bool {
	return !slices.ContainsFunc(keysOf(all, other), func(key string) bool { return all[key].census != other[key].census })
}

func (all families) created() (total int) {
	for _, f := range all {
		total += f.created
	}
	return total
}

// A Norm is how an undisturbed run ends.
type Norm struct {
	Words Vocabulary
	// Typical holds the indexes of the undisturbed runs that it is made of. A race may have struck the others.
	Typical []int

	model    families
	patterns map[string]patterns
	links    []link
}

// NormOf returns the Norm of at least one undisturbed run. The other runs only add to its vocabulary.
func NormOf(undisturbed, others []Outcome) Norm {
	n := Norm{Words: Learn(undisturbed, others), patterns: map[string]patterns{}}
	var runs []families
	for _, o := range undisturbed {
		runs = append(runs, n.Words.familiesOf(o))
	}
	like := func(model families) (indexes []int) {
		for i, run := range runs {
			if run.sameObjects(model) {
				indexes = append(indexes, i)
			}
		}
		return indexes
	}
	// A race usually makes objects twice, so of two outcomes that are as common, the smaller is the right one.
	n.model = slices.MinFunc(runs, func(a, b families) int {
		return cmp.Or(cmp.Compare(len(like(b)), len(like(a))), cmp.Compare(a.created(), b.created()))
	})
	n.Typical = like(n.model)
	runs = slices.DeleteFunc(runs, func(run families) bool { return !run.sameObjects(n.model) })

	for _, run := range runs {
		for key := range run {
			n.learn(key, runs)
		}
	}
	n.links = n.linksIn(runs)
	return n
}

func (n Norm) learn(key string, runs []families) {
	if n.patterns[key] != nil {
		return
	}
	var samples []values
	for _, run := range runs {
		samples = append(samples, run[key].values)
	}
	n.patterns[key] = patternsOf(samples)
}

// Compare returns the ways in which a run has ended differently, with those in objects first.
func (n Norm) Compare(o Outcome, secrets *Secrets) (differences []Difference) {
	var inValues []Difference
	got := n.Words.familiesOf(o)
	for _, key := range keysOf(n.model, got) {
		want, f := n.model[key], got[key]
		f.kind, f.label = cmp.Or(f.kind, want.kind), cmp.Or(f.label, want.label)
		if f.census != want.census {
			differences = append(differences, censusDifference(key, f, want.census))
		}
		// An object that is missing, or has been deleted, lacks every field.
		if f.left != want.left || f.deleted-f.created > want.deleted-want.created {
			continue
		}
		for _, d := range n.patterns[key].departures(f.values) {
			inValues = append(inValues, valueDifference(key, f, d, secrets))
		}
	}
	return slices.Concat(differences, inValues, n.brokenLinks(got))
}

// A place is where one value is, in every run.
type place struct{ key, path string }

// A link is a generated value, such as a password, that the undisturbed runs all repeat in another place.
// Each is noise by itself, but the two must agree.
type link struct{ source, copy place }

func (n Norm) linksIn(runs []families) (links []link) {
	var noisy []place
	for _, key := range slices.Sorted(maps.Keys(n.patterns)) {
		for _, path := range slices.Sorted(maps.Keys(n.patterns[key])) {
			if n.patterns[key][path].fewest > 0 {
				noisy = append(noisy, place{key: key, path: path})
			}
		}
	}
	for _, source := range noisy {
		if slices.ContainsFunc(runs, func(run families) bool { return !isToken(run.at(source)) }) {
			continue
		}
		for _, target := range noisy {
			l := link{source: source, copy: target}
			holds := !slices.ContainsFunc(runs, func(run families) bool { return !l.holds(run) })
			if holds && source != target && !slices.Contains(links, link{source: target, copy: source}) {
				links = append(links, l)
			}
		}
	}
	return links
}

func (all families) at(p place) []value { return all[p.key].values[p.path] }

// isToken leaves out numbers and times, which can agree by chance.
func isToken(found []value) bool {
	const shortest = 8
	if len(found) != 1 {
		return false
	}
	text := found[0].masked
	return len(text) >= shortest && !strings.Contains(text, " ") && strings.Trim(text, "0123456789+-.:TZhmnsµ") != ""
}

func (l link) holds(run families) bool {
	return slices.ContainsFunc(run.at(l.copy), func(v value) bool { return strings.Contains(v.Text, run.at(l.source)[0].Text) })
}

func (n Norm) brokenLinks(got families) (differences []Difference) {
	for _, l := range n.links {
		if len(got.at(l.source)) == 1 && len(got.at(l.copy)) > 0 && !l.holds(got) {
			differences = append(differences, linkDifference(l, got))
		}
	}
	return differences
}
