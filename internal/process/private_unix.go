//go:build unix

package process

import (
	"io/fs"
	"os"
	"syscall"
)

func isOwn(info fs.FileInfo) bool {
	stat, ok := info.Sys().(*syscall.Stat_t)
	return ok && int(stat.Uid) == os.Getuid() && info.Mode().Perm() == 0o700
}

// socketParents returns the folders to put sockets under. It prefers /tmp, because a shell and an
// IDE may have different values of TMPDIR, and a socket's path must be short.
func socketParents() []string { return []string{"/tmp", os.TempDir()} }
