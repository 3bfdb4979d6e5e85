//go:build unix

package standin

import (
	"os"

	"golang.org/x/sys/unix"
)

// launcherID returns the parent's id, or -1 if the launcher ended before this program could ask. Whatever
// adopts an orphan is usually in another session, which a launcher is only if it has given us our own.
func launcherID() int {
	parent := os.Getppid()
	own, _ := unix.Getsid(0)
	if theirs, err := unix.Getsid(parent); err == nil && theirs != own && own != os.Getpid() {
		return -1
	}
	return parent
}
