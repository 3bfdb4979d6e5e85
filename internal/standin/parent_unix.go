//go:build unix

package standin

import (
	"os"

	"golang.org/x/sys/unix"
)

// launcherID returns the parent's process id, or -1 if the launcher has already exited and
// another process has adopted this one. The adopter is usually in a different Unix session.
// A launcher is in a different session only if it made this process a session leader.
func launcherID() int {
	parent := os.Getppid()
	own, _ := unix.Getsid(0)
	if theirs, err := unix.Getsid(parent); err == nil && theirs != own && own != os.Getpid() {
		return -1
	}
	return parent
}
