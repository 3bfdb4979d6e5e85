// Package printable escapes users' text, so that it cannot control a terminal or pass for a line of
// kcmenv's own output. Some kinds, such as roles, allow almost any name.
package printable

import (
	"strconv"
	"strings"
	"unicode/utf8"
)

// Name returns a name as it is, or quoted if any of it is not printable.
func Name(name string) string {
	if Line(name) == name {
		return name
	}
	return strconv.Quote(name)
}

// Line escapes what is not printable in a line, such as a message that holds a name.
func Line(text string) string {
	var line strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if character := text[:size]; strconv.IsPrint(r) && utf8.ValidString(character) {
			line.WriteString(character)
		} else {
			line.WriteString(strings.Trim(strconv.Quote(character), `"`))
		}
		text = text[size:]
	}
	return line.String()
}

// Error returns err, which may be nil, with Line applied to its message.
func Error(err error) error {
	if err == nil {
		return nil
	}
	return escapedError{err}
}

type escapedError struct{ cause error }

func (e escapedError) Error() string { return Line(e.cause.Error()) }

func (e escapedError) Unwrap() error { return e.cause }
