// Package recent has a map that forgets old entries, so that a long test run needs no more memory than a short one.
package recent

import (
	"maps"
	"slices"
)

const generationSize = 5000

// A Map keeps two generations of entries, and drops the older when the newer is full. The zero value is empty.
type Map[K comparable, V any] struct {
	young, old   map[K]V
	hasForgotten bool
}

// Put sets a key's value.
func (m *Map[K, V]) Put(key K, value V) {
	if m.young == nil || len(m.young) >= generationSize {
		m.hasForgotten = m.old != nil
		m.young, m.old = map[K]V{}, m.young
	}
	m.young[key] = value
	delete(m.old, key)
}

// Get returns a key's value, and whether it has one.
func (m *Map[K, V]) Get(key K) (V, bool) {
	if value, ok := m.young[key]; ok {
		return value, true
	}
	value, ok := m.old[key]
	return value, ok
}

// Delete removes a key.
func (m *Map[K, V]) Delete(key K) {
	delete(m.young, key)
	delete(m.old, key)
}

// Values returns each key's value, in no order.
func (m *Map[K, V]) Values() []V {
	return slices.AppendSeq(slices.Collect(maps.Values(m.old)), maps.Values(m.young))
}

// HasForgotten reports whether any entry may have been dropped.
func (m *Map[K, V]) HasForgotten() bool { return m.hasForgotten }
