package outcome

import (
	"regexp"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

var (
	uidPattern = regexp.MustCompile(`[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}`)
	// addressPattern matches those of simulated pods and nodes. A node's is not in its status.
	addressPattern = regexp.MustCompile(`\b(198\.1[89]\.\d+\.\d+|2001:2::[0-9a-f]+:[0-9a-f]+)\b`)
	timePattern    = regexp.MustCompile(`\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d+)?`)
)

// Masks hide what is known to differ from run to run. That cannot all be learned, because two runs
// may well begin within one second, or get the same node.
type Masks struct {
	namespace string
	now       time.Time
	// nodes is nil if there are none.
	nodes *regexp.Regexp
}

// NewMasks returns the Masks of a run in a namespace, at a time, on a cluster with some nodes.
func NewMasks(namespace string, now time.Time, nodes []corev1.Node) Masks {
	m := Masks{namespace: namespace, now: now}
	traits := sets.New[string]()
	for _, node := range nodes {
		traits.Insert(regexp.QuoteMeta(node.Name), regexp.QuoteMeta(node.Labels[corev1.LabelTopologyZone]))
		for _, address := range node.Status.Addresses {
			traits.Insert(regexp.QuoteMeta(address.Address))
		}
	}
	if traits.Delete("").Len() > 0 {
		m.nodes = regexp.MustCompile(`\b(` + strings.Join(sets.List(traits), "|") + `)\b`)
		m.nodes.Longest()
	}
	return m
}

// IsOwn reports whether a namespace is the one that the scenario was given.
func (m Masks) IsOwn(namespace string) bool { return namespace == m.namespace }

// Apply returns a text with a word in capitals in place of the namespace, and of each UID, simulated address, recent time and node.
func (m Masks) Apply(text string) string {
	text = strings.ReplaceAll(text, m.namespace, "NAMESPACE")
	text = uidPattern.ReplaceAllString(text, "UID")
	text = addressPattern.ReplaceAllString(text, "ADDRESS")
	text = timePattern.ReplaceAllStringFunc(text, m.maskIfRecent)
	if m.nodes != nil {
		text = m.nodes.ReplaceAllString(text, "NODE")
	}
	return text
}

// maskIfRecent leaves a distant time, which the test may have chosen.
func (m Masks) maskIfRecent(text string) string {
	const recent = 48 * time.Hour
	day, err := time.Parse(time.DateOnly, text[:len(time.DateOnly)])
	if err != nil || m.now.Sub(day).Abs() > recent {
		return text
	}
	return "TIME"
}

// Fields applies the masks to the fields' paths and texts.
func (m Masks) Fields(fields []Field) (masked []Field) {
	for _, field := range fields {
		field.Path, field.Text = m.Apply(field.Path), m.Apply(field.Text)
		masked = append(masked, field)
	}
	return masked
}
