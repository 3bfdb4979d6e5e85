// Package docs_test keeps the manual true to the code.
package docs_test

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// preamble declares what a snippet may take for granted.
const preamble = `package snippets

import (
	"context"
	"errors"
	"os"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

var (
	t            *testing.T
	ctx          context.Context
	env          *kcmenv.Environment
	cfg          *rest.Config
	c            client.Client
	setup        func(ctrl.Manager) error

	owner, child, cart client.Object
)
`

func pages(t *testing.T) map[string]string {
	paths, err := filepath.Glob("*.md")
	kit.Must(t, err)
	contents := map[string]string{}
	for _, path := range append(paths, "../README.md", "../CONTRIBUTING.md", "../CHANGELOG.md") {
		contents[path] = kit.ReadFile(t, path)
	}
	return contents
}

func TestSnippetsCompile(t *testing.T) {
	source := preamble
	for path, page := range pages(t) {
		for _, match := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatchIndex(page, -1) {
			// A whole file is an example, which a test or a script of its own runs.
			if strings.HasPrefix(page[match[2]:], "package ") {
				continue
			}
			source += fmt.Sprintf("\nfunc _() {\n//line %s:%d\n%s}\n", path, 1+strings.Count(page[:match[2]], "\n"), page[match[2]:match[3]])
		}
	}
	// With no snippets, the imports would be unused and this would fail.
	virtual, err := filepath.Abs("snippets/snippets.go")
	kit.Must(t, err)
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": {virtual: kit.WriteFile(t, filepath.Join(t.TempDir(), "snippets.go"), source)}})
	kit.Must(t, err)
	kit.Go(t, "build", "-overlay", kit.WriteFile(t, filepath.Join(t.TempDir(), "overlay.json"), string(overlay)), "./snippets")
}

func TestTheFirstTestIsTheOneThatRuns(t *testing.T) {
	kit.WantText(t, kit.ReadFile(t, "start.md"), "```go\n"+kit.ReadFile(t, "../examples/quickstart/quickstart_test.go")+"```")
}

func TestLinksLeadSomewhere(t *testing.T) {
	for path, page := range pages(t) {
		for _, match := range regexp.MustCompile(`\]\(([^)#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(page, -1) {
			target := path
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(path), match[1])
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", path, err)
			} else if heading := regexp.MustCompile(`(?im)^#+ ` + strings.ReplaceAll(match[2], "-", ",?[ -]") + "$"); match[2] != "" && !heading.MatchString(kit.ReadFile(t, target)) {
				t.Errorf("%s: %s has no heading %q", path, target, match[2])
			}
		}
	}
}

func TestEveryVariableIsListed(t *testing.T) {
	listed, variable := kit.ReadFile(t, "variables.md"), regexp.MustCompile(`[Gg]etenv\("(\w+)"\)|"((?:KCM|KUBEBUILDER|ENVTEST)_[A-Z0-9_]+)"`)
	found := 0
	for _, dir := range []string{"../cmd", "../internal", "../kcmenv"} {
		kit.Must(t, filepath.WalkDir(dir, func(path string, _ fs.DirEntry, err error) error {
			if filepath.Ext(path) != ".go" || strings.HasSuffix(path, "_test.go") || strings.Contains(path, "testkit") {
				return err
			}
			for _, match := range variable.FindAllStringSubmatch(kit.ReadFile(t, path), -1) {
				if name := match[1] + match[2]; name != "PATH" && !strings.Contains(listed, "`"+name+"`") {
					t.Errorf("%s reads %s, which variables.md does not list", path, name)
				}
				found++
			}
			return nil
		}))
	}
	if found == 0 {
		t.Error("found no variables in the code")
	}
}
