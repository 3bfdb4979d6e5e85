// Package printable escapes users' text, so that it cannot control a terminal or pass for a line of
// kcmenv's own output. Some kinds, such as roles, allow almost any name.
package printable

import (
	"fmt"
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

// A line longer than this loses its middle. The end stays, because that is where the advice is.
const longestLine, keptEnd = 1000, 250

// Cap shortens each line of a text that is too long to read, and says so in the line.
func Cap(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		if len(line) > longestLine {
			start, end := strings.ToValidUTF8(line[:longestLine-2*keptEnd], ""), strings.ToValidUTF8(line[len(line)-keptEnd:], "")
			lines[i] = fmt.Sprintf("%s [... %d bytes cut ...] %s", start, len(line)-len(start)-len(end), end)
		}
	}
	return strings.Join(lines, "\n")
}

// Indent indents each line of a text, and shortens it as Cap does.
func Indent(text string) string { return "  " + strings.ReplaceAll(Cap(text), "\n", "\n  ") }

// Brief returns the first characters of a text, with dots if there are more.
func Brief(text string, most int) string {
	if characters := []rune(text); len(characters) > most {
		return string(characters[:most]) + "..."
	}
	return text
}

// Times returns "once", "2 times" and so on.
func Times(n int) string {
	if n == 1 {
		return "once"
	}
	return fmt.Sprintf("%d times", n)
}
