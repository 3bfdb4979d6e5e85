package explain

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// maxTroubles limits what the error of a wait says about the operator.
const maxTroubles = 3

// lastReconcile says what the operator has done about an object that waits for it.
func (c Cluster) lastReconcile(o kube.Object) string {
	return cmp.Or(c.Operator.LastReconcile(o), "is its controller running?")
}

// troubles returns indented lines on what is wrong with the operator's work near an object. They go
// first in the error of a wait, because whatever else is missing usually follows from them.
func (c Cluster) troubles(o kube.Object) string {
	troubles := c.Operator.Troubles(o)
	if len(troubles) > maxTroubles {
		troubles = append(troubles[:maxTroubles], fmt.Sprintf("and %d more in the operator", len(troubles)-maxTroubles))
	}
	var lines strings.Builder
	for _, trouble := range troubles {
		lines.WriteString("  " + strings.ReplaceAll(trouble, "\n", "\n  ") + "\n")
	}
	return lines.String()
}
