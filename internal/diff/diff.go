// Package diff compares two objects field by field.
package diff

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
)

// A Change is a field that differs. Its values are JSON, or "" where the field is missing.
type Change struct{ Path, Before, After string }

// Fields returns the innermost fields in which two JSON documents differ, sorted by path.
func Fields(before, after json.RawMessage) (changes []Change) {
	was, is := map[string]string{}, map[string]string{}
	flatten("", before, was)
	flatten("", after, is)
	all := maps.Clone(was)
	maps.Copy(all, is)
	for _, path := range slices.Sorted(maps.Keys(all)) {
		if was[path] != is[path] {
			changes = append(changes, Change{Path: path, Before: was[path], After: is[path]})
		}
	}
	return changes
}

var plainKey = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_-]*$`)

func flatten(path string, value json.RawMessage, into map[string]string) {
	var fields map[string]json.RawMessage
	var items []json.RawMessage
	switch {
	case json.Unmarshal(value, &fields) == nil && len(fields) > 0:
		for key, field := range fields {
			flatten(Join(path, key), field, into)
		}
	case json.Unmarshal(value, &items) == nil && len(items) > 0:
		for i, item := range items {
			flatten(fmt.Sprintf("%s[%d]", path, i), item, into)
		}
	default:
		into[path] = string(value)
	}
}

// Join returns the path of a field of the object at a path.
func Join(path, key string) string {
	switch {
	case !plainKey.MatchString(key):
		return path + "[" + strconv.Quote(key) + "]"
	case path == "":
		return key
	default:
		return path + "." + key
	}
}
