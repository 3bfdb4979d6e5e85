//go:build unix

package binaries

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// countingBinary writes a program that prints a version, and notes each of its runs.
func countingBinary(t *testing.T, path, version string, size int) string {
	return kit.WriteFile(t, path, fmt.Sprintf("#!/bin/sh\necho run >>%q\necho %s \"$@\"\nexit\n%s", filepath.Dir(path)+"/runs", version, strings.Repeat("#", size)))
}

func TestAnswersAreRememberedWhileTheBinaryIsTheSame(t *testing.T) {
	home := t.TempDir()
	t.Setenv("HOME", home)
	want := func(path, question, answer string, runs int) {
		t.Helper()
		got, err := Ask(t.Context(), APIServer, path, question)
		kit.Must(t, err)
		if ran := strings.Count(kit.ReadFile(t, filepath.Join(filepath.Dir(path), "runs")), "\n"); got != answer+" "+question+"\n" || ran != runs {
			t.Errorf("got %q after %d runs, want %s after %d", got, ran, answer, runs)
		}
	}
	cache, err := os.UserCacheDir()
	kit.Must(t, err)
	answers := filepath.Join(cache, answersFolder)

	binary := countingBinary(t, filepath.Join(t.TempDir(), APIServer), "1.34.1", smallestReal)
	want(binary, "--version", "1.34.1", 1)
	want(binary, "--version", "1.34.1", 1)
	want(binary, "--help", "1.34.1", 2)
	countingBinary(t, binary, "1.34.2", smallestReal)
	want(binary, "--version", "1.34.2", 3)
	for _, name := range kit.Entries(t, answers) {
		kit.Must(t, os.Truncate(filepath.Join(answers, name), 20))
	}
	want(binary, "--version", "1.34.2", 4)
	want(binary, "--help", "1.34.2", 5)
	want(binary, "--version", "1.34.2", 5)

	script := countingBinary(t, filepath.Join(t.TempDir(), APIServer), "1.34.3", 0)
	shim := filepath.Join(t.TempDir(), APIServer)
	kit.Must(t, os.Symlink(countingBinary(t, filepath.Join(filepath.Dir(shim), "version-manager"), "1.34.3", smallestReal), shim))
	for _, path := range []string{script, shim} {
		want(path, "--version", "1.34.3", 1)
		want(path, "--version", "1.34.3", 2)
	}

	kit.Must(t, os.Remove(binary))
	successor := countingBinary(t, filepath.Join(t.TempDir(), APIServer), "1.35.0", smallestReal)
	if want(successor, "--version", "1.35.0", 1); len(kit.Entries(t, answers)) != 1 {
		t.Errorf("kept %q, want only the answer of the binary that exists", kit.Entries(t, answers))
	}
	for runs, unusable := range []string{"", kit.WriteFile(t, filepath.Join(home, "file"), "")} {
		t.Setenv("HOME", unusable)
		want(successor, "--version", "1.35.0", 2+runs)
	}
}
