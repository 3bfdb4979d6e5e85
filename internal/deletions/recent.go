package deletions

import (
	"maps"
	"slices"
)

const generationSize = 5000

// recent is a map that forgets old entries. It keeps two generations of entries, and drops
// the older when the newer is full.
type recent[K comparable, V any] struct {
	young, old   map[K]V
	hasForgotten bool
}

func (r *recent[K, V]) put(key K, value V) {
	if r.young == nil || len(r.young) >= generationSize {
		r.hasForgotten = r.old != nil
		r.young, r.old = map[K]V{}, r.young
	}
	r.young[key] = value
}

func (r *recent[K, V]) get(key K) (V, bool) {
	if value, ok := r.young[key]; ok {
		return value, true
	}
	value, ok := r.old[key]
	return value, ok
}

func (r *recent[K, V]) delete(key K) {
	delete(r.young, key)
	delete(r.old, key)
}

func (r *recent[K, V]) values() []V {
	return slices.AppendSeq(slices.Collect(maps.Values(r.old)), maps.Values(r.young))
}
