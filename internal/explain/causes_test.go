package explain

import (
	"fmt"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func TestAChainEndsInItsCause(t *testing.T) {
	numbered := func(i int) kube.Object {
		o := kube.Named(kube.Core("Node", false), "", fmt.Sprint(i))
		o.UID = types.UID(o.Name)
		return o
	}
	for name, test := range map[string]struct {
		// waitsFor has, for each object, those that it waits for. The others are held.
		waitsFor map[int][]int
		limit    int
		want     string
	}{
		"short":   {map[int][]int{0: {1}}, 9, "0: waits|1: held"},
		"long":    {map[int][]int{0: {1}, 1: {2}, 2: {3}, 3: {4}, 4: {5}, 5: {6}}, 9, "0: waits|1: waits|and so on, through 2 more objects|4: waits|5: waits|6: held"},
		"cycle":   {map[int][]int{0: {1}, 1: {0}}, 9, "0: waits|1: waits, and they own each other in a cycle; delete one, or remove a reference"},
		"diamond": {map[int][]int{0: {1, 2}, 2: {1}}, 9, "0: waits|1: held|0: waits|2: waits, which is explained above"},
		"wide":    {map[int][]int{0: {1, 2, 3, 4}}, 2, "0: waits|1: held|and 3 more objects"},
		"freed":   {map[int][]int{0: {1}, 1: {}}, 9, "0: waits|1: " + GoesShortly},
	} {
		c := newCauses(test.limit)
		var explain func(int)
		explain = func(i int) {
			others, waits := test.waitsFor[i]
			if !waits {
				c.say(numbered(i), "held")
			}
			for _, next := range others {
				c.follow(numbered(i), "waits", numbered(next), func() { explain(next) })
			}
		}
		c.visit(numbered(0))
		explain(0)
		if got := strings.ReplaceAll(strings.Join(c.finish(), "|"), "Node ", ""); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}
