package manifest

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/yaml"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func crd(name string) string {
	return fmt.Sprintf("apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\nmetadata:\n  name: %s\n"+
		"spec:\n  group: example.com\n  names: {kind: Cart}\n", name)
}

func asJSON(t *testing.T, text string) string {
	converted, err := yaml.YAMLToJSON([]byte(text))
	kit.Must(t, err)
	return string(converted)
}

func readCRDs(t *testing.T, content string) (names string, err error) {
	crds, err := CRDs([]string{kit.WriteFile(t, filepath.Join(t.TempDir(), "crds.yaml"), content)}, true)
	for _, crd := range crds {
		names += crd.Name + " "
	}
	return names, err
}

func TestEveryCRDIsReadHoweverTheFileIsSaved(t *testing.T) {
	wide := func(order unicode.Endianness) func(string) string {
		return func(s string) string {
			encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(s)
			return encoded
		}
	}
	encodings := []func(string) string{strings.Clone, func(s string) string { return "\ufeff" + s }, wide(unicode.LittleEndian), wide(unicode.BigEndian)}
	random := rand.New(rand.NewPCG(3, 4))
	for range 200 {
		var documents, values []string
		want := ""
		for i := range 1 + random.IntN(4) {
			name := fmt.Sprint("crd", i)
			want, documents, values = want+name+" ", append(documents, crd(name)), append(values, asJSON(t, crd(name)))
		}
		layouts := []string{
			strings.Join(documents, "---\n"),
			"# Generated.\n---\n" + strings.Join(documents, "...\n---\n\n--- # next\nkind: Service\n---\n") + "---",
			strings.Join(values, "\n"),
			strings.Join(values, "\n---\n"),
			"[" + strings.Join(values, ",\n") + "]",
			"apiVersion: v1\nkind: List\nitems:\n- " + strings.Join(values, "\n- "),
		}
		text := strings.ReplaceAll(layouts[random.IntN(len(layouts))], "\n", []string{"\n", "\r\n", "\r"}[random.IntN(3)])
		if got, err := readCRDs(t, encodings[random.IntN(len(encodings))](text)); err != nil || got != want {
			t.Fatalf("got %q, %v; want %q for %q", got, err, want, text)
		}
	}
}

func TestAFileThatCannotBeReadWholeIsNamed(t *testing.T) {
	nested := "a0: &a0 [" + strings.Repeat("x, ", 9) + "x]\n"
	for i := range 80 {
		nested += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i+1, i)
	}
	aliases := func(count int) string {
		return "big: &a " + strings.Repeat("x", 200<<10) + "\nmany: [" + strings.Repeat("*a,", count) + "]\n"
	}
	for name, test := range map[string][2]string{
		"no separator":           {crd("a") + crd("b"), `is a "---" missing`},
		"none before a Service":  {crd("a") + "apiVersion: v1\nkind: Service\n", `is a "---" missing`},
		"none after an end mark": {crd("a") + "...\n" + crd("b"), `is a "---" missing`},
		"none after JSON":        {asJSON(t, crd("a")) + "\n" + crd("b"), `is a "---" missing`},
		"text on the separator":  {crd("a") + "--- {}\n", "separator"},
		"a Helm template":        {"{{- if .Values.crds }}\n" + crd("a") + "{{- end }}\n", "helm template"},
		"a templated name":       {crd("{{ .Values.name }}"), "helm template"},
		"a field of wrong type":  {crd("a") + "  versions: v1\n", "versions"},
		"lists within lists":     {strings.Repeat("[", 3000) + strings.Repeat("]", 3000), "nested more than"},
		"many aliases":           {crd("a") + aliases(20000), "limit of 32 MiB"},
		"aliases of aliases":     {crd("a") + nested, "limit of 32 MiB"},
		"aliases in many parts":  {strings.Repeat(aliases(100)+"---\n", 2), "limit of 32 MiB"},
		"an alias of itself":     {crd("a") + "loop: &a [*a]\n", "limit of 32 MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := readCRDs(t, test[0])
			kit.WantError(t, err, "crds.yaml, document ", test[1])
		})
	}
}

// Whatever a suite gives envtest today must give the same CRDs here.
func TestAgreesWithEnvtest(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{
		"a.yaml":       crd("replaced") + "  scope: Cluster\n---\n" + crd("replaced") + "  scope: Namespaced\n",
		".hidden.yaml": crd("hidden"),
		"loose.yml":    strings.Replace(crd("loose"), "kind: Custom", "Kind: Custom", 1) + "  preserveUnknownFields: no\n  versions: [&v {name: 1}, *v]\n",
		"merged.yaml":  "<<: " + asJSON(t, crd("merged")),
		"twice.yaml":   "apiVersion: apiextensions.k8s.io/v1\nkind: CustomResourceDefinition\n" + crd("twice"),
		"patch.yaml":   "kind: CustomResourceDefinition\nmetadata: {name: replaced}\n",
		"samples.yaml": "apiVersion: v1\nkind: Secret\napiVersion: v1\nkind: Secret\n",
		"README.md":    "words: [",
		"sub/c.yaml":   crd("nested"),
	} {
		kit.WriteFile(t, filepath.Join(dir, name), content)
	}
	theirs := envtest.CRDInstallOptions{Paths: []string{dir, filepath.Join(dir, "README.md"), filepath.Join(dir, "absent")}}
	kit.Must(t, envtest.ReadCRDFiles(&theirs))
	ours, err := CRDs(theirs.Paths, false)
	kit.Must(t, err)
	if same := LastOfEachName(append(theirs.CRDs, ours...)); len(ours) != 5 || len(same) != 5 {
		t.Fatalf("got %d CRDs, and envtest %d; want the same five", len(ours), len(theirs.CRDs))
	}
	for _, want := range theirs.CRDs {
		for _, got := range ours {
			if got.Name == want.Name && !reflect.DeepEqual(got, want) {
				t.Errorf("got %v, want %v", got, want)
			}
		}
	}
	_, err = CRDs(theirs.Paths, true)
	kit.WantError(t, err, "absent")
}

func TestWebhooks(t *testing.T) {
	hook := func(kind, version string) string {
		return "apiVersion: admissionregistration.k8s.io/" + version + "\rkind: " + kind + "WebhookConfiguration\rmetadata: {name: " + kind + "}\r"
	}
	read := func(content string) (Webhooks, error) {
		return ReadWebhooks([]string{kit.WriteFile(t, filepath.Join(t.TempDir(), "hooks.yaml"), content)}, true)
	}
	got, err := read(hook("Mutating", "v1") + "---\r" + hook("Validating", "v1"))
	if err != nil || len(got.Mutating) != 1 || len(got.Validating) != 1 || got.Validating[0].Name != "Validating" {
		t.Errorf("got %v, %v; want one of each", got, err)
	}
	_, err = read(hook("Mutating", "v1") + hook("Validating", "v1"))
	kit.WantError(t, err, "hooks.yaml", `"---" missing`)
	_, err = read(hook("Validating", "v1beta1"))
	kit.WantError(t, err, "hooks.yaml", "needs apiVersion admissionregistration.k8s.io/v1")
}
