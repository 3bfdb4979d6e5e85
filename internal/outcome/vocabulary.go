package outcome

import (
	"regexp"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"
)

var (
	wordPattern = regexp.MustCompile(`[A-Za-z0-9]+`)
	// chosenPattern matches what a person may have written. Kubernetes generates words without vowels.
	chosenPattern = regexp.MustCompile(`^(?i)[a-z]*[aeiouy][a-z]*$`)
	// clockPattern matches what may be a time, such as 1767225600 or 20260101t120000.
	clockPattern = regexp.MustCompile(`\d{6}`)
)

// A Vocabulary holds the words of names and paths that were not generated. That goes beyond
// generateName, since operators also put hashes, counters and random text into names.
type Vocabulary struct{ words sets.Set[string] }

// Learn returns the words that every undisturbed run has, and the readable ones that any two runs have.
func Learn(undisturbed, others []Outcome) Vocabulary {
	inUndisturbed, inAny := map[string]int{}, map[string]int{}
	for i, o := range slices.Concat(undisturbed, others) {
		for word := range o.words() {
			inAny[word]++
			if i < len(undisturbed) {
				inUndisturbed[word]++
			}
		}
	}
	v := Vocabulary{words: sets.New[string]()}
	for word, runs := range inAny {
		if inUndisturbed[word] == len(undisturbed) && !clockPattern.MatchString(word) || runs > 1 && chosenPattern.MatchString(word) {
			v.words.Insert(word)
		}
	}
	return v
}

func (o Outcome) words() sets.Set[string] {
	texts, words := sets.New[string](), sets.New[string]()
	for _, object := range o.Objects {
		texts.Insert(object.Namespace, object.Name)
		for _, field := range object.Fields {
			texts.Insert(field.Path)
		}
	}
	for text := range texts {
		words.Insert(wordPattern.FindAllString(o.Masks.Apply(text), -1)...)
	}
	return words
}

// Blur returns a name or a path as it is in every run, with a star for each generated word.
func (v Vocabulary) Blur(masks Masks, name string) string { return v.blur(masks.Apply(name)) }

func (v Vocabulary) blur(masked string) string {
	return blur(masked, func(word string) bool { return !v.words.Has(word) })
}

// generated returns the words of an outcome that are long enough to be recognised in a value.
func (v Vocabulary) generated(o Outcome) sets.Set[string] {
	const shortest = 5
	words := o.words().Difference(v.words)
	for word := range words {
		if len(word) < shortest {
			words.Delete(word)
		}
	}
	return words
}

func blur(text string, generated func(word string) bool) string {
	return wordPattern.ReplaceAllStringFunc(text, func(word string) string {
		if generated(word) {
			return "*"
		}
		return word
	})
}
