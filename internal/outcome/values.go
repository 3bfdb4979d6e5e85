package outcome

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

// A value is a Field with its text as it is compared.
type value struct {
	Field
	masked string
}

// values holds those of one object, or of several with one name, by blurred path.
type values map[string][]value

// A pattern is what some samples have in common at one path.
type pattern struct {
	// example holds the values of the first sample that has the path.
	example []value
	// steady holds those that every sample has. Each has from fewest to most others, which are noise.
	steady       []value
	fewest, most int
	noisy        bool
}

// patterns holds them by blurred path.
type patterns map[string]pattern

func patternsOf(samples []values) patterns {
	all := patterns{}
	for _, sample := range samples {
		for path, example := range sample {
			if _, known := all[path]; !known {
				all[path] = patternAt(path, example, samples)
			}
		}
	}
	return all
}

func patternAt(path string, example []value, samples []values) pattern {
	p := pattern{example: example, steady: example}
	for _, sample := range samples {
		p.steady = subtract(p.steady, subtract(p.steady, sample[path]))
	}
	var counts []int
	for _, sample := range samples {
		noise := subtract(sample[path], p.steady)
		counts = append(counts, weight(noise))
		p.noisy = p.noisy || len(noise) > 0
	}
	p.fewest, p.most = slices.Min(counts), slices.Max(counts)
	return p
}

// subtract returns what is left of some values once each of the others has taken one that is equal.
func subtract(from, others []value) (left []value) {
	takers := map[string]int{}
	for _, v := range others {
		takers[v.masked]++
	}
	for _, v := range from {
		takers[v.masked]--
		if takers[v.masked] < 0 {
			left = append(left, v)
		}
	}
	return left
}

// weight counts noise. A text counts once, since a key or a certificate may have a line more or less.
func weight(noise []value) (count int) {
	lines := 0
	for _, v := range noise {
		switch {
		case v.masked == "":
		case v.line:
			lines = 1
		default:
			count++
		}
	}
	return count + lines
}

// departure returns the values that should be there and are not, and those that should not be and are.
// Noise may be anything, but it must be there if it always is.
func (p pattern) departure(got []value) (missing, extra []value) {
	missing, rest := subtract(p.steady, got), subtract(got, p.steady)
	switch {
	case !p.noisy:
		return missing, rest
	case p.fewest == p.most && weight(rest) != p.most:
		return subtract(p.example, got), rest
	case len(missing) > 0:
		return missing, subtract(rest, p.example)
	default:
		return nil, nil
	}
}

// A Likeness is what one object has in common, at one point, in several runs.
type Likeness struct {
	words    Vocabulary
	patterns patterns
}

// LikenessOf returns that of some samples. These, and what is given to Fits, must have had their masks applied.
func LikenessOf(words Vocabulary, samples ...[]Field) Likeness {
	l := Likeness{words: words}
	var all []values
	for _, sample := range samples {
		all = append(all, l.valuesOf(sample))
	}
	l.patterns = patternsOf(all)
	return l
}

func (l Likeness) valuesOf(fields []Field) values {
	all := values{}
	for _, field := range fields {
		path := l.words.blur(field.Path)
		all[path] = append(all[path], value{Field: field, masked: field.Text})
	}
	return all
}

// Fits reports whether an object differs from the samples only as they differ from each other.
func (l Likeness) Fits(fields []Field) bool {
	return len(l.patterns.departures(l.valuesOf(fields))) == 0
}

// A departure is that of one path.
type departure struct {
	path           string
	missing, extra []value
}

func (p patterns) departures(got values) (all []departure) {
	for _, path := range keysOf(p, got) {
		if missing, extra := p[path].departure(got[path]); len(missing)+len(extra) > 0 {
			all = append(all, departure{path: path, missing: missing, extra: extra})
		}
	}
	return all
}

// keysOf returns the keys of two maps, sorted.
func keysOf[A, B any](a map[string]A, b map[string]B) []string {
	return sets.List(sets.KeySet(a).Union(sets.KeySet(b)))
}
