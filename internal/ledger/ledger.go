// Package ledger undoes what kcmenv writes into its caller's structs. Those structs are envtest's
// API, so the writes cannot be avoided: flags go in through them, and callers read ports and
// certificates out of them.
package ledger

import (
	"reflect"
	"slices"
)

// A Ledger remembers the original values of fields, so that kcmenv's changes to them can be undone.
// The zero value is empty.
type Ledger struct{ entries []entry }

type entry struct{ seal, revert func() }

// Track remembers a value that is read and written through functions, such as a flag.
func Track[T any](l *Ledger, get func() T, set func(T)) {
	before := get()
	var after *T
	l.entries = append(l.entries, entry{
		seal: func() {
			left := get()
			after = &left
		},
		revert: func() {
			if after == nil || same(get(), *after) {
				set(before)
			}
		},
	})
}

// Watch remembers the values of fields.
func Watch[T any](l *Ledger, fields ...*T) {
	for _, field := range fields {
		Track(l, func() T { return *field }, func(value T) { *field = value })
	}
}

// WatchSlice is Watch for a slice whose elements the caller may replace in place.
func WatchSlice[T any](l *Ledger, field *[]T) {
	Track(l, func() []T { return slices.Clone(*field) }, func(value []T) { *field = value })
}

// Seal marks the end of kcmenv's own changes. A value that changes later is the caller's.
func (l *Ledger) Seal() {
	for _, e := range l.entries {
		e.seal()
	}
}

// Revert restores each value that the caller has not changed since Seal, and empties the Ledger.
func (l *Ledger) Revert() {
	for _, e := range slices.Backward(l.entries) {
		e.revert()
	}
	l.entries = nil
}

// same reports whether two values are equal. It compares pointers by identity, because a pointer to
// an equal copy can only have been set by the caller.
func same[T any](a, b T) bool {
	if x, y := reflect.ValueOf(a), reflect.ValueOf(b); x.Kind() == reflect.Pointer {
		return x.Equal(y)
	}
	return reflect.DeepEqual(a, b)
}
