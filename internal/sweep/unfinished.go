package sweep

import (
	"fmt"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// These limit the error of a Reset that has timed out.
const shownObjects, shownErrors = 15, 15

// unfinished returns the lines that say what a Reset has left undone, and why.
func unfinished(left plan, obstacle error) []string {
	var objects []string
	describe := func(work []kube.Object, state string) {
		for _, o := range work {
			objects = append(objects, o.String()+": "+state)
		}
	}
	describe(left.recreate, "has not come back")
	describe(slices.Concat(left.disown, left.inspect), "may still differ from how it was")
	describe(left.remove, "remains")
	var errs []string
	if obstacle != nil {
		errs = strings.Split(obstacle.Error(), "\n")
	}
	switch {
	case len(objects) > 0:
		return slices.Concat(firstOf(objects, shownObjects, "objects"), firstOf(errs, shownErrors, "errors"),
			[]string{"is a webhook in the way, or is a controller undoing the work?"})
	case len(errs) > 0:
		return firstOf(errs, shownErrors, "errors")
	default:
		return []string{"the time ran out before the cluster was seen to be clean, and any object may remain; allow more"}
	}
}

func firstOf(lines []string, most int, what string) []string {
	if len(lines) <= most {
		return lines
	}
	return append(lines[:most:most], fmt.Sprintf("and %d more %s", len(lines)-most, what))
}
