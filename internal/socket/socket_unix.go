//go:build unix

package socket

import "os"

// parents returns the folders to put sockets under. It prefers /tmp, because a shell and an IDE may
// have different values of TMPDIR, and a socket's path must be short.
func parents() []string { return []string{"/tmp", os.TempDir()} }
