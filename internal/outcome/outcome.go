// Package outcome compares how the runs of one scenario have ended. It does no I/O.
//
// No two runs end alike to the letter. [Masks] hide what is known to differ, such as UIDs. A [Vocabulary]
// tells which words of a name were generated. And a [Norm] learns the rest from the undisturbed runs.
package outcome

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/diff"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// An Outcome is how one run has ended.
type Outcome struct {
	Masks Masks
	// Objects holds every object that the run has had, whether or not it is still there.
	Objects []Object
}

// An Object is one object, with one UID.
type Object struct {
	Kind            schema.GroupKind
	Namespace, Name string
	// Created and Deleted say what has happened during the run.
	Created, Deleted bool
	// Fields is its final content. If the run did not create it, it has only those that the run changed.
	Fields []Field
}

// Describe names an object as a report does. The run's own namespace goes without saying.
func (m Masks) Describe(kind, namespace, name string) string {
	if m.IsOwn(namespace) {
		namespace = ""
	}
	return strings.TrimSpace(kind + " " + kube.QualifiedName(namespace, name))
}

// A Field is one innermost value of an object. An item of a list is known by its name or its type, as in
// status.conditions[Ready].reason, and never by its position. So several Fields can have one path.
type Field struct {
	Path, Text string
	// line is set if Text is one of a string's several lines, each of which is a Field.
	line bool
}

// bookkeeping holds the fields that only identify an object, or count the writes to it.
var bookkeeping = []string{
	"apiVersion", "kind", "metadata.name", "metadata.namespace", "metadata.uid", "metadata.creationTimestamp",
	"metadata.resourceVersion", "metadata.generation", "metadata.managedFields",
}

// FieldsOf returns the fields of an object in JSON, sorted by path.
func FieldsOf(content json.RawMessage) []Field {
	var head struct {
		APIVersion, Kind string
		Metadata         struct{ Generation json.Number }
	}
	if json.Unmarshal(content, &head) != nil {
		return nil
	}
	f := flattener{generation: head.Metadata.Generation.String(), secret: head.APIVersion == "v1" && head.Kind == "Secret"}
	f.add("", content)
	slices.SortStableFunc(f.fields, func(a, b Field) int { return cmp.Compare(a.Path, b.Path) })
	return f.fields
}

type flattener struct {
	generation string
	secret     bool
	fields     []Field
}

func (f *flattener) add(path string, value json.RawMessage) {
	if slices.Contains(bookkeeping, path) {
		return
	}
	// The value has been decoded as part of its parent, so its first byte shows its type.
	switch value[0] {
	case '{':
		var fields map[string]json.RawMessage
		_ = json.Unmarshal(value, &fields)
		for key, field := range fields {
			f.add(diff.Join(path, key), field)
		}
	case '[':
		var items []json.RawMessage
		_ = json.Unmarshal(value, &items)
		for _, item := range items {
			f.add(path+"["+keyOf(item)+"]", item)
		}
	case '"':
		f.addText(path, f.decode(path, value))
	case 'n':
	default:
		f.fields = append(f.fields, Field{Path: path, Text: f.relative(path, string(value))})
	}
}

var plainItem = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9_./-]*)?$`)

// keyOf returns what stands for an item of a list, which is "" if it has neither a name nor a type.
func keyOf(item json.RawMessage) string {
	var known struct{ Name, Type string }
	_ = json.Unmarshal(item, &known) // It need not be an object.
	key := cmp.Or(known.Name, known.Type)
	if !plainItem.MatchString(key) {
		return strconv.Quote(key)
	}
	return key
}

func (f *flattener) decode(path string, value json.RawMessage) (text string) {
	var decoded []byte
	if f.secret && Within(path, "data") && json.Unmarshal(value, &decoded) == nil {
		return string(decoded)
	}
	_ = json.Unmarshal(value, &text)
	return f.relative(path, text)
}

// relative replaces an observed generation, because a sound operator may need more writes in one run than in another.
func (f *flattener) relative(path, text string) string {
	own := path == "status.observedGeneration" || Within(path, "status.conditions") && strings.HasSuffix(path, "].observedGeneration")
	switch {
	case !own:
		return text
	case text == f.generation:
		return "the current generation"
	default:
		return "an earlier generation"
	}
}

// addText adds each line by itself, so that one password does not hide the rest of a file.
func (f *flattener) addText(path, text string) {
	// A status that has been cleared is as good as one that was never set.
	if text == "" && Within(path, "status") {
		return
	}
	lines := strings.Split(text, "\n")
	for _, line := range lines {
		f.fields = append(f.fields, Field{Path: path, Text: line, line: len(lines) > 1})
	}
}

// Within reports whether a path is that of a field, or of something inside it.
func Within(path, field string) bool {
	rest, found := strings.CutPrefix(path, field)
	return found && (rest == "" || rest[0] == '.' || rest[0] == '[')
}

// Changes returns the fields at the paths where after differs from before. One that has gone has the text "(removed)".
func Changes(before, after []Field) (changes []Field) {
	was, is := byPath(before), byPath(after)
	for _, field := range after {
		if !slices.Equal(was[field.Path], is[field.Path]) {
			changes = append(changes, field)
		}
	}
	for _, field := range before {
		if is[field.Path] == nil {
			changes = append(changes, Field{Path: field.Path, Text: "(removed)"})
		}
	}
	return changes
}

func byPath(fields []Field) map[string][]string {
	texts := map[string][]string{}
	for _, field := range fields {
		texts[field.Path] = append(texts[field.Path], field.Text)
	}
	return texts
}
