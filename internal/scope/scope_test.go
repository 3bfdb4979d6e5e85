package scope

import (
	"slices"
	"strings"
	"testing"
)

func TestWhatATestUsesAndReaches(t *testing.T) {
	suite, left, right := Test{Name: "TestMain", Custom: true}, Test{Name: "left", Custom: true}, Test{Name: "right", Custom: true}
	n := NewNamespaces(func() []string { return []string{"elsewhere"} })
	for namespace, owner := range map[string]Test{"a": {Name: "TestA"}, "sub": {Name: "TestA/sub"}, "ab": {Name: "TestAB"}, "ended": {Name: "TestA"}, "right": right} {
		n.Add(namespace, owner)
	}
	n.End("ended")
	n.Operates(left)
	n.Operates(right)
	within := func(includes Func) string {
		all := []string{"default", "a", "sub", "ab", "ended", "right", "elsewhere"}
		return strings.Join(slices.DeleteFunc(all, func(home string) bool { return !includes(home) }), " ")
	}
	for test, want := range map[Test]struct{ uses, reaches string }{
		{Name: "TestA"}:               {"default a", "default a sub ended"},
		{Name: "TestA/sub"}:           {"default a sub", "default a sub ended"},
		{Name: "TestA/other"}:         {"default a", "default a ended"},
		{Name: "a spec", Alone: true}: {"default a sub ab right", "default a sub ab ended right"},
		suite:                         {"default", "default a sub ab ended"},
		right:                         {"default right", "default a sub ab ended right"},
	} {
		if uses, reaches := within(n.UsedBy(test)), within(n.ReachOf(test)); uses != want.uses || reaches != want.reaches {
			t.Errorf("%s uses %q and reaches %q, want %q", test.Name, uses, reaches, want)
		}
	}
}
