package explain

import (
	"fmt"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// maxTroubles limits what the error of a wait says about the operator.
	maxTroubles = 3
	// neverReconciled is said of an object that waits for a controller, if none is known to have seen it.
	neverReconciled = "is its controller running?"
)

// troubles returns indented lines on what is wrong with the operator's work near an object. They go
// first in the error of a wait, because whatever else is missing usually follows from them.
func (c Cluster) troubles(o kube.Object) string {
	troubles := c.Operator.Troubles(o)
	if len(troubles) > maxTroubles {
		troubles = append(troubles[:maxTroubles], fmt.Sprintf("and %d more in the operator", len(troubles)-maxTroubles))
	}
	var lines strings.Builder
	for _, trouble := range troubles {
		lines.WriteString(printable.Indent(trouble) + "\n")
	}
	return lines.String()
}
