package outcome

import (
	"cmp"
	"encoding/base64"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"
)

const (
	hidden = "(a Secret's value)"
	// A shorter value is hidden only where it stands alone, since it would be found in any text.
	shortestSecret = 5
)

// isConfidential reports whether a field may hold a Secret's values. kubectl copies them to an annotation.
func isConfidential(kind schema.GroupKind, path string) bool {
	return kind == schema.GroupKind{Kind: "Secret"} && (Within(path, "data") || Within(path, "metadata.annotations"))
}

// Secrets remembers the values of Secrets, to hide them wherever an operator has copied them to. The zero value has none.
type Secrets struct {
	mu     sync.Mutex
	values sets.Set[string]
}

// Note adds the values of a Secret, line by line, and in the forms in which they may be printed.
func (s *Secrets) Note(secret *corev1.Secret) {
	values := slices.Collect(maps.Values(secret.StringData))
	for _, value := range secret.Data {
		values = append(values, string(value))
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values == nil {
		s.values = sets.New[string]()
	}
	for _, value := range values {
		s.values.Insert(base64.StdEncoding.EncodeToString([]byte(value)))
		for line := range strings.Lines(value) {
			line = strings.TrimSpace(line)
			quoted := strconv.Quote(line)
			s.values.Insert(line, quoted[1:len(quoted)-1])
		}
	}
	s.values.Delete("")
}

// Hide returns a text without any of the values.
func (s *Secrets) Hide(text string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values.Has(strings.TrimSpace(text)) {
		return hidden
	}
	var found []string
	for value := range s.values {
		// A message may have cut the value short.
		for n := shortestSecret; n <= len(value) && strings.Contains(text, value[:n]); n++ {
			if n == len(value) {
				found = append(found, value)
			} else if cut := value[:n] + "..."; strings.Contains(text, cut) {
				found = append(found, cut)
			}
		}
	}
	// One value may be part of another.
	slices.SortFunc(found, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	var pairs []string
	for _, value := range found {
		pairs = append(pairs, value, hidden)
	}
	return strings.NewReplacer(pairs...).Replace(text)
}
