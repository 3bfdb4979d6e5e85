package outcome

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	longestValue = 100
	mostValues   = 4
)

// A Difference is one way in which a run has ended differently.
type Difference struct {
	Text string
	// Field names what differs if that is a value, which more undisturbed runs may show to be noise.
	Field string
	// Surplus is set if an object has been made too often.
	Surplus bool
	// Place is the same wherever the same thing differs, and Detail if it also differs in the same way. Neither may be printed.
	Place, Detail string
}

func censusDifference(key string, got family, want census) Difference {
	d := Difference{Place: key, Surplus: got.created > want.created}
	d.Detail = fmt.Sprint(d.Surplus, got.left > want.left, got.left < want.left)
	switch history := fmt.Sprintf("was %s; undisturbed, it is %s", got.against(want), want.against(got.census)); {
	case got.left == 0 && want.left > 0:
		d.Text = fmt.Sprintf("%s is missing: it %s", got.label, history)
	case got.left > 0 && want.left == 0:
		d.Text = fmt.Sprintf("%s should not exist: it %s", got.label, history)
	default:
		d.Text = got.label + " " + history
	}
	return d
}

// against describes a census, as far as it is of interest beside another.
func (c census) against(other census) string {
	switch {
	case c == census{} && other.created == 0:
		return "never deleted"
	case c == census{}:
		return "never created"
	case c.created == 0:
		return "deleted " + printable.Times(c.deleted)
	case c.deleted == 0:
		return "created " + printable.Times(c.created)
	default:
		return fmt.Sprintf("created %s and deleted %s", printable.Times(c.created), printable.Times(c.deleted))
	}
}

func valueDifference(key string, f family, d departure, secrets *Secrets) Difference {
	all := slices.Concat(d.extra, d.missing)
	path := all[0].Path
	show := func(found []value) string { return quote(found, secrets) }
	if isConfidential(f.kind, path) {
		show = conceal
	}
	// Several values share the path of a list's items, of a text's lines, and of a family's fields.
	several := all[0].line || strings.Contains(path, "[]") || f.left > 1
	var text string
	switch {
	case len(d.missing) == 0 && several:
		text = "also has " + show(d.extra)
	case len(d.missing) == 0:
		text = fmt.Sprintf("is %s; undisturbed, it is not set", show(d.extra))
	case len(d.extra) == 0 && several:
		text = "lacks " + show(d.missing)
	case len(d.extra) == 0:
		text = fmt.Sprintf("is not set; undisturbed, it is %s", show(d.missing))
	case isConfidential(f.kind, path):
		text = "has another value than undisturbed"
	default:
		text = fmt.Sprintf("is %s; undisturbed, it is %s", show(d.extra), show(d.missing))
	}
	var detail []string
	for _, v := range d.extra {
		detail = append(detail, v.masked)
	}
	slices.Sort(detail)
	field := f.label + ": " + printable.Line(path)
	return Difference{Text: field + " " + text, Field: field, Place: key + " " + d.path, Detail: fmt.Sprint(detail)}
}

func conceal([]value) string { return "a value" }

var literalPattern = regexp.MustCompile(`^(-?[0-9.]+|true|false|(the current|an earlier) generation)$`)

func quote(found []value, secrets *Secrets) string {
	var shown []string
	for _, v := range found[:min(len(found), mostValues)] {
		text := printable.Brief(secrets.Hide(v.Text), longestValue)
		if !literalPattern.MatchString(text) {
			text = strconv.Quote(text)
		}
		shown = append(shown, text)
	}
	if len(found) > mostValues {
		shown = append(shown, fmt.Sprintf("and %d more", len(found)-mostValues))
	}
	return strings.Join(shown, ", ")
}

func linkDifference(l link, got families) Difference {
	name := func(p place) string { return got[p.key].label + ": " + printable.Line(got.at(p)[0].Path) }
	text := fmt.Sprintf("%s does not agree with %s; undisturbed, it does", name(l.copy), name(l.source))
	return Difference{Text: text, Field: name(l.copy), Place: fmt.Sprint(l)}
}
