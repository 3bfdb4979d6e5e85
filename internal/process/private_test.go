//go:build unix

package process

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestOnlyAPrivateFolderIsFound(t *testing.T) {
	guard, err := NewGuard(t.TempDir(), "")
	kit.Must(t, err)
	defer guard.Close()
	label := fmt.Sprint("test", os.Getpid())
	listener, err := guard.Listen(label)
	kit.Must(t, err)
	defer listener.Close()
	path := listener.Addr().String()
	want := func(situation string, paths ...string) {
		t.Helper()
		if found := FindSockets(label); !slices.Equal(found, paths) {
			t.Errorf("%s: found %q, want %q", situation, found, paths)
		}
	}
	t.Setenv("TMPDIR", t.TempDir())
	want("with another TMPDIR", path)
	kit.Must(t, os.Chmod(filepath.Dir(path), 0o770))
	want("open to a group")
	kit.Must(t, os.Chmod(filepath.Dir(path), 0o700))
	// Only root can give a folder away.
	if os.Geteuid() == 0 {
		kit.Must(t, os.Chown(filepath.Dir(path), 65534, 65534))
		want("another user's")
	}
	kit.Must(t, guard.Close())
	if _, err := os.Lstat(filepath.Dir(path)); err == nil {
		t.Error("the folder has outlived the guard")
	}
}
