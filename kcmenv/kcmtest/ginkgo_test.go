package kcmtest_test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/printable"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A lesson is what a failing spec's own output must say. No other spec's may name its object.
type lesson struct{ object, cause, cure string }

var lessons = map[string]lesson{
	"invents an owner":                    {"default/invented-fixture", "never existed", "create a real owner"},
	"deletes a dependent by hand":         {"default/by-hand-child", "had already deleted it", "do not delete dependents by hand"},
	"strips foregroundDeletion":           {"default/stripped", "had already removed its finalizer", "replace it with a wait"},
	"looks at half-deleted state":         {"default/half-deleted", "has let this object go", "PauseGC"},
	"reuses a name":                       {"default/reused-child", "a successor of the same name", "before reusing the name"},
	"forgets to make its pods ready":      {"/forgotten-", "Pending", "write its status"},
	"has an operator that gives up":       {"/misspelt", "has given up on Secret", "check the spelling"},
	"has an operator that drops an error": {"ConfigMap careless", "an assertion of the scenario's fails", "KCM_INTERRUPT=error:step1:create:configmaps:careless"},
	"lacks a grant":                       {"default:ungranted", "may not list secrets", "allow it in a ClusterRole"},
}

type spec struct{ LeafNodeType, LeafNodeText, State, CapturedGinkgoWriterOutput string }

// runGinkgo runs a suite in testdata/ginkgo, below any command that wrapper has. It also returns the standard error.
func runGinkgo(t *testing.T, wrapper []string, args ...string) (_ []spec, stderr string) {
	dir := t.TempDir()
	command := slices.Concat(wrapper, []string{"go", "tool", "ginkgo", "--no-color", "--randomize-all", "--json-report=report.json", "--output-dir=" + dir}, args)
	ginkgo := exec.Command(command[0], command[1:]...)
	// GOFLAGS may name another go.mod, for this module.
	ginkgo.Dir, ginkgo.Env = filepath.Join(kit.Root(), "testdata", "ginkgo"), append(ginkgo.Environ(), "GOFLAGS=")
	var output, errOutput strings.Builder
	ginkgo.Stdout, ginkgo.Stderr = &output, &errOutput
	_ = ginkgo.Run() // The specs fail on purpose.
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s\n%s", printable.Cap(output.String()), &errOutput)
		}
	})
	var suites []struct{ SpecReports []spec }
	kit.Must(t, json.Unmarshal([]byte(kit.ReadFile(t, filepath.Join(dir, "report.json"))), &suites))
	return suites[0].SpecReports, errOutput.String()
}

func TestGinkgo(t *testing.T) {
	for mode, args := range map[string][]string{"serial": nil, "parallel": {"-p", "--procs=2"}} {
		t.Run(mode, func(t *testing.T) {
			ran := 0
			specs, _ := runGinkgo(t, nil, args...)
			for _, s := range specs {
				output := s.CapturedGinkgoWriterOutput
				own, teaches := lessons[s.LeafNodeText]
				if fails := teaches || strings.HasPrefix(s.LeafNodeText, "fails"); s.State != map[bool]string{true: "failed", false: "passed"}[fails] {
					t.Errorf("%s %q has %s", s.LeafNodeType, s.LeafNodeText, s.State)
				}
				if teaches {
					ran++
					kit.WantText(t, output, own.object, own.cause, own.cure)
				} else {
					wantNone(t, output, `"cure"`, "what happened")
				}
				for _, other := range lessons {
					if other != own {
						wantNone(t, output, other.object)
					}
				}
			}
			if ran != len(lessons) {
				t.Errorf("%d of the %d specs ran", ran, len(lessons))
			}
		})
	}
}
