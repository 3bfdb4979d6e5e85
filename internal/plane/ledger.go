package plane

import (
	"reflect"
	"slices"
)

// A ledger undoes what kcmenv writes into its caller's structs. Those structs are envtest's API, so
// the writes cannot be avoided: flags go in through them, and callers read ports and certificates
// out of them. The zero value is empty.
type ledger struct{ entries []entry }

type entry struct{ seal, revert func() }

// track remembers a value that is read and written through functions, such as a flag.
func track[T any](l *ledger, get func() T, set func(T)) {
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

// watch remembers the values of fields.
func watch[T any](l *ledger, fields ...*T) {
	for _, field := range fields {
		track(l, func() T { return *field }, func(value T) { *field = value })
	}
}

// watchSlice is watch for a slice whose elements the caller may replace in place.
func watchSlice[T any](l *ledger, field *[]T) {
	track(l, func() []T { return slices.Clone(*field) }, func(value []T) { *field = value })
}

// seal marks the end of kcmenv's own changes. A value that changes later is the caller's.
func (l *ledger) seal() {
	for _, e := range l.entries {
		e.seal()
	}
}

// revert restores each value that the caller has not changed since seal, and empties the ledger.
func (l *ledger) revert() {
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
