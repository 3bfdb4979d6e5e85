package diff

import (
	"slices"
	"testing"
)

func TestFieldsNamesTheInnermostChanges(t *testing.T) {
	before := `{"same":{"a":1},"status":{"conditions":[{"time":"1"}],"gone":true},"labels":{"example.com/a":"x"},"list":[]}`
	after := `{"same":{"a":1},"status":{"conditions":[{"time":"2"}]},"labels":{"example.com/a":"y"},"list":[1]}`
	want := []Change{
		{`labels["example.com/a"]`, `"x"`, `"y"`}, {"list", "[]", ""}, {"list[0]", "", "1"},
		{"status.conditions[0].time", `"1"`, `"2"`}, {"status.gone", "true", ""},
	}
	if got := Fields([]byte(before), []byte(after)); !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}
