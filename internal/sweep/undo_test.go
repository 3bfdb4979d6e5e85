package sweep

import (
	"fmt"
	"reflect"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/yaml"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// version returns an object with some content. Each of owners is a manager, a space, and its fields.
func version(t *testing.T, content string, owners ...string) *unstructured.Unstructured {
	var managed []string
	for _, owner := range owners {
		manager, owned, _ := strings.Cut(owner, " ")
		managed = append(managed, fmt.Sprintf("{manager: %s, operation: Update, fieldsV1: {%s}}", manager, owned))
	}
	object := &unstructured.Unstructured{}
	kit.Must(t, yaml.Unmarshal(fmt.Appendf(nil, "{kind: Thing, metadata: {managedFields: [%s]}, %s}", strings.Join(managed, ","), content), object))
	return object
}

func TestUndoTakesBackOnlyWhatTestsChanged(t *testing.T) {
	const (
		testsA       = `test "f:spec": {"f:a": {}}`
		testsBoth    = `test "f:spec": {"f:a": {}, "f:b": {}}`
		controllersB = `kube-controller-manager "f:spec": {"f:b": {}}`
	)
	for name, test := range map[string]struct {
		was, now *unstructured.Unstructured
		want     string
	}{
		"a change":                {version(t, "spec: {a: 1}", testsA), version(t, "spec: {a: 2}", testsA), "spec: {a: 1}"},
		"an addition":             {version(t, "spec: {a: 1}", testsA), version(t, "spec: {a: 1, b: 2}", testsBoth), "spec: {a: 1}"},
		"a removal":               {version(t, "spec: {a: 1, b: 2}", testsBoth), version(t, "spec: {a: 1}", testsA), "spec: {a: 1, b: 2}"},
		"a new section":           {version(t, "x: 1"), version(t, "x: 1, spec: {a: 1}", testsA), "x: 1"},
		"a list":                  {version(t, "spec: {a: [1, 2]}", testsA), version(t, "spec: {a: [2]}", testsA), "spec: {a: [1, 2]}"},
		"a controller's change":   {version(t, "spec: {a: 1, b: 1}", testsA, controllersB), version(t, "spec: {a: 2, b: 2}", testsA, controllersB), "spec: {a: 1, b: 2}"},
		"a controller's addition": {version(t, "spec: {a: 1}", testsA), version(t, "spec: {a: 1, b: 2}", testsA, controllersB), "spec: {a: 1, b: 2}"},
		"a controller's removal":  {version(t, "spec: {a: 1, b: 2}", testsA, controllersB), version(t, "spec: {a: 1}", testsA), "spec: {a: 1}"},
		"a field taken from a controller": {
			version(t, "spec: {a: 1, b: 1}", testsA, controllersB), version(t, "spec: {a: 1, b: 2}", testsBoth), "spec: {a: 1, b: 1}",
		},
		"what nobody owns, as a pod's node": {version(t, "spec: {a: 1}", testsA), version(t, "spec: {a: 1, b: 2}", testsA), "spec: {a: 1, b: 2}"},
		"managed fields that were cleared":  {version(t, "spec: {a: 1}", testsA), version(t, "spec: {a: 2}"), "spec: {a: 1}"},
	} {
		got, want := undo(test.was, test.now), version(t, test.want)
		got.Object["metadata"] = want.Object["metadata"]
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, want %v", name, got.Object, want.Object)
		}
	}
}
