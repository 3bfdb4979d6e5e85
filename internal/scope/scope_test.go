package scope

import (
	"slices"
	"strings"
	"testing"
)

func TestWhatATestUsesAndReaches(t *testing.T) {
	suite, left, right := Test{Name: "TestMain", Custom: true}, Test{Name: "left", Custom: true}, Test{Name: "right", Custom: true}
	n := NewNamespaces(func() []string { return []string{"elsewhere"} })
	for namespace, owner := range map[string]Test{"a": {Name: "TestA"}, "sub": {Name: "TestA/sub"}, "ab": {Name: "TestAB"}, "ended": {Name: "TestA"}, "right": right, "suites": suite} {
		n.Add(namespace, owner)
	}
	n.End("ended")
	n.Operates(left)
	n.Operates(right)
	within := func(includes Func) string {
		all := []string{"default", "a", "sub", "ab", "ended", "right", "suites", "elsewhere"}
		return strings.Join(slices.DeleteFunc(all, func(home string) bool { return !includes(home) }), " ")
	}
	for test, want := range map[Test]struct{ uses, reaches string }{
		{Name: "TestA"}:               {"default a suites", "default a sub ended suites"},
		{Name: "TestA/sub"}:           {"default a sub suites", "default a sub ended suites"},
		{Name: "TestA/other"}:         {"default a suites", "default a ended suites"},
		{Name: "a spec", Alone: true}: {"default a sub ab right suites", "default a sub ab ended right suites"},
		suite:                         {"default suites", "default a sub ab ended right suites"},
		right:                         {"default right suites", "default a sub ab ended right suites"},
		left:                          {"default suites", "default a sub ab ended suites"},
	} {
		if uses, reaches := within(n.UsedBy(test)), within(n.ReachOf(test)); uses != want.uses || reaches != want.reaches {
			t.Errorf("%s uses %q and reaches %q, want %q", test.Name, uses, reaches, want)
		}
	}
	if !n.Serves(Test{Name: "TestControllers"}, Test{Name: "a spec", Alone: true}) {
		t.Error("the Go test that runs Ginkgo does not serve its specs")
	}
}
