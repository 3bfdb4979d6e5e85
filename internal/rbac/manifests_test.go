package rbac

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

const (
	roleYAML    = "apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata:\n  name: r\n  creationTimestamp: null\nrules:\n- verbs: [get]\n"
	roleJSON    = "{\n\t\"apiVersion\": \"rbac.authorization.k8s.io/v1\", \"kind\": \"Role\", \"metadata\": {\"name\": \"r\"}\n}"
	accountJSON = `{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "a"}}`
)

func names(manifests []resource) string {
	var all []string
	for _, m := range manifests {
		all = append(all, m.object.GetObjectKind().GroupVersionKind().Kind+"/"+m.object.GetName())
	}
	return strings.Join(all, " ")
}

// forms are documents as people have them, with what each holds.
var forms = [][2]string{
	{roleYAML, "Role/r"},
	{"# Source: chart/templates/role.yaml\n" + roleYAML, "Role/r"},
	{accountJSON, "ServiceAccount/a"},
	{strings.Replace(roleYAML, "creationTimestamp: null", "labels: {app: a, app: a}", 1), "Role/r"},
	{roleYAML + "- &pods {resources: [pods], verbs: [get]}\n- {<<: *pods, resources: [secrets]}", "Role/r"},
	{"", ""},
	{"# only a comment", ""},
	{"resources:\n- role.yaml", ""},
	{"apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization", ""},
	{"- op: add\n  path: /rules/-", ""},
	{"apiVersion: apps/v1\nkind: Deployment\nmetadata: {labels: {a: b, a: b}}", ""},
	{"apiVersion: iam.example.com/v1\nkind: Role\nspec: {}", ""},
	{"apiVersion: example.com/v1\nkind: AllowList\nitems: [1]", ""},
	{"apiVersion: v1\nkind: List\nitems:\n- " + accountJSON + "\n- {kind: Secret}", "ServiceAccount/a"},
	{"apiVersion: rbac.authorization.k8s.io/v1\nkind: RoleList\nitems: [{metadata: {name: r}}]", "Role/r"},
}

func TestAnyMixOfFormsReadsTheSame(t *testing.T) {
	random := rand.New(rand.NewPCG(8, 9))
	savings := []func(string) string{
		func(s string) string { return s },
		func(s string) string { return strings.ReplaceAll(s, "\n", "\r\n") },
		func(s string) string { return strings.ReplaceAll(s, "\n", "\r") },
		func(s string) string { return "\ufeff" + s },
		func(s string) string {
			wide, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(s)
			return wide
		},
	}
	for range 300 {
		var documents, want []string
		for range random.IntN(5) {
			form := forms[random.IntN(len(forms))]
			documents, want = append(documents, form[0]), append(want, strings.Fields(form[1])...)
		}
		text := strings.Join(documents, []string{"\n---\n", "\n--- # next\n"}[random.IntN(2)])
		got, err := parseManifests("file", []byte(savings[random.IntN(len(savings))](text)))
		if err != nil || names(got) != strings.Join(want, " ") {
			t.Fatalf("got %q, %v; want %q for:\n%s", names(got), err, want, text)
		}
	}
}

func TestJSON(t *testing.T) {
	for _, text := range []string{roleJSON + "\n" + accountJSON, "[" + roleJSON + "," + accountJSON + "]", roleJSON + "\n---\n" + accountJSON} {
		if got, err := parseManifests("file", []byte(text)); err != nil || names(got) != "Role/r ServiceAccount/a" {
			t.Errorf("got %q, %v for:\n%s", names(got), err, text)
		}
	}
}

func TestMalformedDocumentsAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"kind: [":           "yaml",
		"just some words":   "expected a Kubernetes object",
		roleYAML + roleYAML: `is a "---" missing`,
		strings.Replace(roleYAML, "verbs", "verb", 1):                          `unknown field "rules[0].verb"`,
		strings.Replace(roleYAML, "[get]", "get", 1):                           "verbs",
		strings.Replace(roleYAML, "kind: Role", "kind: role", 1):               `has no kind "role"`,
		strings.Replace(roleYAML, "/v1", "/v1beta1", 1):                        "needs apiVersion rbac.authorization.k8s.io/v1",
		strings.Replace(roleYAML, "name: r", "namespace: ns", 1):               "no metadata.name",
		strings.Replace(roleYAML, "name: r", "name: {{ .Release.Name }}-r", 1): "yaml",
	} {
		_, err := parseManifests("rbac.yaml", []byte("---\n"+roleYAML+"---\n"+text))
		kit.WantError(t, err, "rbac.yaml, document 2: ", want)
	}
}

func TestPaths(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{"a.YML": roleYAML, "b.json": accountJSON, "README.md": "words", "._a.yaml": "\x00", "sub/c.yaml": roleYAML} {
		kit.WriteFile(t, filepath.Join(dir, name), content)
	}
	if got, err := readManifests([]string{dir, kit.WriteFile(t, filepath.Join(t.TempDir(), "no-extension"), roleYAML)}); err != nil || names(got) != "Role/r ServiceAccount/a Role/r" {
		t.Errorf("got %q, %v", names(got), err)
	}
	huge := kit.WriteFile(t, filepath.Join(t.TempDir(), "huge.yaml"), "")
	kit.Must(t, os.Truncate(huge, 32<<20+1))
	for path, want := range map[string]string{huge: "limit of 32 MiB", t.TempDir(): "holds no .yaml", filepath.Join(dir, "absent"): "give the path"} {
		_, err := readManifests([]string{path})
		kit.WantError(t, err, path, want)
	}
}

func FuzzManifests(f *testing.F) {
	for _, form := range append(slices.Clone(forms), [2]string{roleJSON + accountJSON}) {
		f.Add([]byte(form[0]))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		manifests, err := parseManifests("file", content)
		if err != nil {
			kit.WantText(t, fmt.Sprintf("%.4s", err), "file")
		}
		for _, m := range manifests {
			if m.settle("default"); m.object.GetName() == "" || newObject(m.object.GetObjectKind().GroupVersionKind().Kind) == nil {
				t.Errorf("accepted %v", m.object)
			}
		}
	})
}
