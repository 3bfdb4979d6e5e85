//go:build unix

package socket

import (
	"io/fs"
	"os"
	"syscall"
)

// parents returns the folders to put sockets under. It prefers /tmp, because a shell and an IDE may
// have different values of TMPDIR, and a socket's path must be short.
func parents() []string { return []string{"/tmp", os.TempDir()} }

func isPrivate(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Getuid() && info.Mode().Perm() == 0o700
}
