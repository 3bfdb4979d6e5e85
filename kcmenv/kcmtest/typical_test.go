//go:build unix

package kcmtest_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A cause is why a spec of testdata/ginkgo/typical fails. One line must give its object and its text.
type cause struct {
	object, text string
	// cure is set where the garbage collector is the reason, so that the log alone must tell.
	cure string
}

var causes = map[string]cause{
	"strips finalizers in a poll":         {"/pg-backup", "garbage collector had already removed its finalizer", "replace it with a wait"},
	"polls for a deletion timestamp":      {"/pg-config", "garbage collector had already deleted it: owner Database pg", "hold it with a finalizer"},
	"updates a collected claim":           {"/pg-archive", "a request to update it was refused, because the garbage collector had already deleted it", "or use them once their owner is deleted"},
	"deletes a dependent by hand":         {"/pg-backup", "a request to delete it got NotFound, because the garbage collector", "do not delete dependents by hand"},
	"invents an owner":                    {"/fixture", "(UID 1234) never existed", "create a real owner"},
	"misspells a secret":                  {"/pg-0", `secret "pg-pasword" not found`, ""},
	"names no node":                       {"/pg-0", "didn't match Pod's node affinity/selector", ""},
	"takes its node down":                 {"/pg-0", `its node "node-2" is not ready`, ""},
	"waits for a job to complete":         {"/pg-backup", "its pods run until they are told to exit", ""},
	"has no storage class":                {"/archive", `its StorageClass "glacier" does not exist`, ""},
	"has a finalizer that nobody removes": {"/pg", `finalizer "example.com/snapshot" remains`, ""},
	"is in a hurry for its namespace":     {":", "waits for the namespace controller", ""},
	"has a long list of bad parameters":   {"/pg", "InvalidConfig: unknown parameters", ""},
	"lacks a grant":                       {`"`, "auditor may not list secrets", ""},
}

func namespaceOf(spec string) string { return strings.ReplaceAll(spec, " ", "-") }

// lineOf returns the number, from zero, of the line that gives a spec's cause.
func lineOf(t *testing.T, text, spec string) int {
	t.Helper()
	parts := []string{namespaceOf(spec) + causes[spec].object, causes[spec].text}
	i := slices.IndexFunc(strings.Split(text, "\n"), func(line string) bool { return kit.Lacks(line, parts...) == nil })
	if i < 0 {
		t.Errorf("no line has %q in:\n%s", parts, text)
	}
	return i
}

func runTypical(t *testing.T, wrapper []string, args ...string) (specs []spec, stderr string) {
	specs, stderr = runGinkgo(t, wrapper, append(args, "./typical")...)
	specs = slices.DeleteFunc(specs, func(s spec) bool { return s.LeafNodeType != "It" })
	failed := 0
	for _, s := range specs {
		if _, fails := causes[s.LeafNodeText]; fails && s.State == "failed" {
			failed++
		} else if s.State != "passed" {
			t.Errorf("%q has %s", s.LeafNodeText, s.State)
		}
	}
	if failed != len(causes) {
		t.Errorf("%d specs failed, want %d", failed, len(causes))
	}
	return specs, stderr
}

func TestATypicalSuiteByImport(t *testing.T) {
	t.Parallel()
	specs, _ := runTypical(t, []string{"env", "KCM_NODES=2"})
	for _, s := range specs {
		logged, report, _ := strings.Cut(s.CapturedGinkgoWriterOutput, "kcmenv: what happened during this test\n")
		own, fails := causes[s.LeafNodeText]
		if own.cure != "" {
			lineOf(t, logged, s.LeafNodeText)
			kit.WantText(t, logged, own.cure)
		} else if s.LeafNodeText != "has fixtures that it never reads" {
			wantNone(t, logged, `"cure"`, "in vain", "reusing the name")
		}
		if !fails {
			wantNone(t, s.CapturedGinkgoWriterOutput, "what happened")
			continue
		}
		// The headline is the first of the five lines.
		if line := lineOf(t, report, s.LeafNodeText); line >= 4 || len(report) > 10000 {
			t.Errorf("%q has its cause in line %d of %d bytes:\n%s", s.LeafNodeText, line+2, len(report), report)
		}
		wantNone(t, report, `"pg-password" not found`, "starts only after 5s")
		if s.LeafNodeText != "names no node" {
			wantNone(t, report, "FailedScheduling")
		}
		for _, other := range specs {
			if other != s {
				wantNone(t, report, namespaceOf(other.LeafNodeText))
			}
		}
	}
}

func TestATypicalSuiteUnderInject(t *testing.T) {
	t.Parallel()
	command, logs := filepath.Join(t.TempDir(), "kcmenv"), t.TempDir()
	kit.Go(t, "build", "-o", command, "./cmd/kcmenv")
	_, report := runTypical(t, []string{command, "inject", "--nodes=2", "--logs", logs, "--"}, "--tags=plain")
	for name := range causes {
		lineOf(t, report, name)
	}
	// Of the specs that pass, only the one with a long Consistently looks like those that gave up.
	for _, line := range strings.Split(report, "\n")[:lineOf(t, report, "misspells a secret")+1] {
		wantNone(t, line, "starts-a-database", "sees-a-", "never-reads")
	}
	wantNone(t, report, "reusing the name", "never-reads/unread-a")
	_, path, _ := strings.Cut(report, "the uncut report is in ")
	uncut := kit.ReadFile(t, strings.TrimSpace(path))
	if filepath.Dir(path) != logs || len(report) > 20000 || len(uncut) < 400000 || !strings.Contains(uncut, "never-reads/unread-a") {
		t.Errorf("printed %d bytes, and wrote %d to %s", len(report), len(uncut), path)
	}
}
