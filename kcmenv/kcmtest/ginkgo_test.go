package kcmtest_test

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A lesson is what a failing spec's own output must say. No other spec's may name its object.
type lesson struct{ object, cause, cure string }

var lessons = map[string]lesson{
	"invents an owner":               {"default/invented-fixture", "never existed", "create a real owner"},
	"deletes a dependent by hand":    {"default/by-hand-child", "had already deleted it", "do not delete dependents by hand"},
	"strips foregroundDeletion":      {"default/stripped", "had already removed its finalizer", "replace it with a wait"},
	"looks at half-deleted state":    {"default/half-deleted", "has let this object go", "PauseGC"},
	"reuses a name":                  {"default/reused-child", "a successor of the same name", "before reusing the name"},
	"forgets to make its pods ready": {"/forgotten-", "Pending", "write its status"},
	"has an operator that gives up":  {"/misspelt", "has given up on Secret", "check the spelling"},
	"lacks a grant":                  {"default:ungranted", "may not list secrets", "allow it in a ClusterRole"},
}

type spec struct{ LeafNodeType, LeafNodeText, State, CapturedGinkgoWriterOutput string }

func runGinkgo(t *testing.T, args ...string) []spec {
	dir := t.TempDir()
	ginkgo := exec.Command("go", append([]string{"tool", "ginkgo", "--no-color", "--randomize-all", "--json-report=report.json", "--output-dir=" + dir}, args...)...)
	// GOFLAGS may name another go.mod, for this module.
	ginkgo.Dir, ginkgo.Env = filepath.Join(kit.Root(), "testdata", "ginkgo"), append(ginkgo.Environ(), "GOFLAGS=")
	output, _ := ginkgo.CombinedOutput() // The specs fail on purpose.
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("%s", output)
		}
	})
	var suites []struct{ SpecReports []spec }
	kit.Must(t, json.Unmarshal([]byte(kit.ReadFile(t, filepath.Join(dir, "report.json"))), &suites))
	return suites[0].SpecReports
}

func TestGinkgo(t *testing.T) {
	for mode, args := range map[string][]string{"serial": nil, "parallel": {"-p", "--procs=2"}} {
		t.Run(mode, func(t *testing.T) {
			ran := 0
			for _, s := range runGinkgo(t, args...) {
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
