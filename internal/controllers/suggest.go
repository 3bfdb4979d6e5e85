package controllers

import (
	"fmt"
	"math"
	"strings"
)

const (
	// typoDistance is the most edits by which a typo may differ from a real name.
	typoDistance = 2
	// maxCompared is how many bytes of a word are compared, which bounds the work on a long one.
	maxCompared = 80
)

// An unknownError reports a word that names no controller in the catalog.
type unknownError struct {
	origin, word, nearest string
	// typo is set if the word is certainly a mistake, and cannot name a controller of a later
	// Kubernetes. It is never set for a word that ends in "-controller", as canonical names do.
	typo bool
}

func (e *unknownError) Error() string {
	return fmt.Sprintf("%s: unknown controller %q; did you mean %q? (\"kcmenv controllers\" lists the names)", e.origin, e.word, e.nearest)
}

func (c Catalog) unknown(origin, word string) *unknownError {
	// People mistake the list for an on/off switch.
	switch word {
	case "false", "off", "no", "0", "disable", "disabled":
		return &unknownError{origin: origin, word: word, nearest: "none", typo: true}
	case "true", "on", "yes", "1", "enable", "enabled":
		return &unknownError{origin: origin, word: word, nearest: "default", typo: true}
	}
	var candidates []string
	for _, name := range c.Names() {
		candidates = append(append(candidates, name), Aliases(name)...)
	}
	for _, preset := range c.Presets() {
		candidates = append(candidates, preset.Name)
	}
	nearest, least := "", math.MaxInt
	for _, candidate := range append(candidates, "all", "none") {
		distance := editDistance(word[:min(len(word), maxCompared)], candidate)
		// Words such as "pvc" and "quota" are many edits from any name, but are part
		// of the intended one.
		if len(word) > typoDistance && strings.Contains(candidate, word) {
			distance = min(distance, typoDistance)
		}
		if distance < least || distance == least && closerInKind(word, candidate, nearest) {
			nearest, least = candidate, distance
		}
	}
	typo := editDistance(word[:min(len(word), maxCompared)], nearest) <= typoDistance && !strings.HasSuffix(word, suffix)
	return &unknownError{origin: origin, word: word, nearest: nearest, typo: typo}
}

// closerInKind breaks a tie in favour of the shortest name that contains the word.
func closerInKind(word, candidate, best string) bool {
	return strings.Contains(candidate, word) && (!strings.Contains(best, word) || len(candidate) < len(best))
}

// editDistance is the Levenshtein distance between two strings of bytes.
func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			substitution := diagonal
			if a[i] != b[j] {
				substitution++
			}
			diagonal = row[j+1]
			row[j+1] = min(substitution, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
