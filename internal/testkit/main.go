// Package testkit is what this module's own tests share.
package testkit

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// patience bounds a wait for something that should happen. Some waits span a
// whole start, so it is as long as the Makefile allows one on a busy machine.
const patience = 2 * time.Minute

var assets, root string

// Assets returns a folder with the five real binaries.
func Assets() string { return assets }

// Root returns the module's folder.
func Root() string { return root }

// Main runs a package's tests with real binaries, and with an environment in
// which nothing can reach a public host or the user's own stores.
func Main(m *testing.M, after func() error) {
	status, err := runTests(m, after)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func runTests(m *testing.M, after func() error) (int, error) {
	gomod, err := exec.Command("go", "env", "GOMOD").Output()
	if err != nil {
		return 0, fmt.Errorf("find the module: %w", err)
	}
	root = filepath.Dir(strings.TrimSpace(string(gomod)))
	if assets = os.Getenv("KUBEBUILDER_ASSETS"); assets == "" {
		find := exec.Command(filepath.Join(root, "hack", "fetch-binaries.sh"))
		find.Env, find.Stderr = append(find.Environ(), "ENVTEST_INSTALLED_ONLY=1"), os.Stderr
		output, err := find.Output()
		if err != nil {
			return 0, fmt.Errorf("the tests need the real binaries, which \"make test\" fetches: %w", err)
		}
		assets = strings.TrimSpace(string(output))
	}
	scratch, err := os.MkdirTemp("", "testkit-")
	if err != nil {
		return 0, err
	}
	defer os.RemoveAll(scratch)
	nothing := httptest.NewServer(http.NotFoundHandler())
	defer nothing.Close()

	for _, variable := range os.Environ() {
		name, _, _ := strings.Cut(variable, "=")
		for _, prefix := range []string{"KCM_", "ENVTEST_", "TEST_ASSET_", "USE_EXISTING_CLUSTER", "ARTIFACTS"} {
			if strings.HasPrefix(name, prefix) {
				_ = os.Unsetenv(name)
			}
		}
	}
	if err := moveHome(filepath.Join(scratch, "home")); err != nil {
		return 0, err
	}
	for name, value := range map[string]string{
		"KUBEBUILDER_ASSETS": assets, "KUBEBUILDER_CONTROLPLANE_START_TIMEOUT": patience.String(),
		"KCM_SOURCES": "release", "KCM_INDEX_URL": nothing.URL, "KCM_RELEASE_URL": nothing.URL,
		"KCM_BIN_DIR": filepath.Join(scratch, "store"), "KUBECONFIG": filepath.Join(scratch, "no-kubeconfig"),
	} {
		if err := os.Setenv(name, value); err != nil {
			return 0, err
		}
	}
	if err := economize(); err != nil {
		return 0, err
	}
	status := m.Run()
	if after != nil {
		err = after()
	}
	return status, err
}

// Must fails the test at once on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError fails the test unless err says all of parts.
func WantError(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one that says %q", parts)
	}
	WantText(t, err.Error(), parts...)
}

// WantText fails the test unless text contains all of parts.
func WantText(t testing.TB, text string, parts ...string) {
	t.Helper()
	if err := Lacks(text, parts...); err != nil {
		t.Error(err)
	}
}

// Lacks returns an error unless text contains all of parts.
func Lacks(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("missing %q in:\n%s", part, text)
		}
	}
	return nil
}

// Eventually waits until check returns nil, and otherwise fails the test with its last error.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	for began := time.Now(); ; time.Sleep(min(2*time.Millisecond+time.Since(began)/20, 100*time.Millisecond)) {
		err := check()
		if err == nil {
			return
		} else if time.Since(began) > patience {
			t.Fatalf("after %s: %v", patience, err)
		}
	}
}

// Unless returns the described error unless ok, for Eventually.
func Unless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// Within returns a context that ends after a time, or with the test.
func Within(t testing.TB, timeout time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	t.Cleanup(cancel)
	return ctx
}

// WriteFile writes an executable file, and the folders above it.
func WriteFile(t testing.TB, path, content string) string {
	t.Helper()
	Must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	holdForks(func() { Must(t, os.WriteFile(path, []byte(content), 0o755)) })
	return path
}

// ReadFile returns a file's content.
func ReadFile(t testing.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Must(t, err)
	return string(content)
}

// Entries returns the names in a folder, or none if it does not exist.
func Entries(t testing.TB, dir string) []string {
	t.Helper()
	entries, err := os.ReadDir(dir)
	if !os.IsNotExist(err) {
		Must(t, err)
	}
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// Go runs the go command in the module's folder, or without Main in the package's.
func Go(t testing.TB, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env = root, append(cmd.Environ(), "GOMAXPROCS=")
	var stderr strings.Builder
	cmd.Stderr = &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", strings.Join(args, " "), err, &stderr)
	}
	return string(output)
}

// economize has the servers that tests start use less CPU time, for more memory. Several run
// at once, so none needs a second core. Benchmarks get the servers as users do.
func economize() error {
	if flag.Parse(); flag.Lookup("test.bench").Value.String() != "" {
		return nil
	}
	return errors.Join(os.Setenv("GOGC", "400"), os.Setenv("GOMAXPROCS", "1"))
}
