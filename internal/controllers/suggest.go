package controllers

import (
	"fmt"
	"math"
	"strings"
)

const (
	// typoDistance is the most edits by which a slip differs from a real name.
	typoDistance = 2
	// maxCompared bounds the work spent on a word that is no name at all.
	maxCompared = 80
)

// An unknownError reports a word that names no controller in the catalog.
type unknownError struct {
	origin, word, nearest string
	// typo is set when the word is a slip for certain, and cannot be a controller
	// of a later Kubernetes. A word spelled as a canonical name never is.
	typo bool
}

func (e *unknownError) Error() string {
	return fmt.Sprintf("%s: unknown controller %q; did you mean %q? (\"kcmenv controllers\" lists the names)", e.origin, e.word, e.nearest)
}

func (c Catalog) unknown(origin, word string) *unknownError {
	// People take the list for a switch.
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
		// "pvc" and "quota" are far from any name, but part of the one meant.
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
