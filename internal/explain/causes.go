package explain

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// chainEnds is how many links are shown at each end of a long chain.
const chainEnds = 2

// causes is an explanation that is being written. Each line is a cause or a link, which only says
// that one object waits for the next. Links are held back until a cause follows, so that a chain
// always ends in a cause.
type causes struct {
	limit int
	lines []string
	links []string

	visited sets.Set[types.UID]
	// following holds the chain of objects that led to the one being explained, to detect cycles.
	following sets.Set[types.UID]
	omitted   int
}

func newCauses(limit int) causes {
	return causes{limit: limit, visited: sets.New[types.UID](), following: sets.New[types.UID]()}
}

func (c *causes) add(cause string) {
	lines := c.links
	if hidden := len(lines) - 2*chainEnds; hidden > 1 {
		lines = slices.Concat(lines[:chainEnds], []string{fmt.Sprintf("and so on, through %d more objects", hidden)}, lines[len(lines)-chainEnds:])
	}
	for _, line := range lines {
		c.lines = append(c.lines, printable.Line(line))
	}
	if c.links, cause = nil, printable.Line(cause); !slices.Contains(c.lines, cause) {
		c.lines = append(c.lines, cause)
	}
}

func (c *causes) say(o kube.Object, cause string) { c.add(o.String() + ": " + cause) }

// visit marks an object as visited, and reports whether the caller should explain it. Once the
// explanation has reached its limit, new objects are only counted.
func (c *causes) visit(o kube.Object) bool {
	if c.visited.Has(o.UID) {
		return false
	}
	if c.visited.Insert(o.UID); len(c.lines) >= c.limit {
		c.omitted++
		return false
	}
	return true
}

// follow adds a link that says that from waits for next, and calls explain to explain next. It
// reports whether next was left out because of the limit.
func (c *causes) follow(from kube.Object, link string, next kube.Object, explain func()) (omitted bool) {
	c.following.Insert(from.UID)
	defer c.following.Delete(from.UID)
	switch seen := c.visited.Has(next.UID); {
	case c.following.Has(next.UID):
		c.say(from, link+", and they own each other in a cycle; delete one, or remove a reference")
	case seen && c.omitted == 0:
		c.say(from, link+", which is explained above")
	case c.visit(next):
		c.links = append(c.links, from.String()+": "+link)
		if explain(); len(c.links) > 0 {
			c.say(next, GoesShortly)
		}
	default:
		return !seen
	}
	return false
}

// GoesShortly ends the line for a terminating object that is not stuck.
const GoesShortly = "nothing holds it any more, so it should go shortly"

func (c *causes) finish() []string {
	if c.omitted > 0 {
		return append(c.lines, fmt.Sprintf("and %d more objects", c.omitted))
	}
	return c.lines
}
