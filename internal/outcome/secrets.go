package outcome

import (
	"cmp"
	"encoding/base64"
	"slices"
	"strconv"
	"strings"
	"sync"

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

// Note adds the values of an object, if it is a Secret.
func (s *Secrets) Note(kind schema.GroupKind, fields []Field) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.values == nil {
		s.values = sets.New[string]()
	}
	for _, field := range fields {
		if text := strings.TrimSpace(field.Text); isConfidential(kind, field.Path) && Within(field.Path, "data") && text != "" {
			quoted := strconv.Quote(text)
			s.values.Insert(text, quoted[1:len(quoted)-1], base64.StdEncoding.EncodeToString([]byte(field.Text)))
		}
	}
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
		if len(value) >= shortestSecret && strings.Contains(text, value) {
			found = append(found, value)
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
