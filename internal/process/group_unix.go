//go:build unix

package process

import (
	"cmp"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

const hasProcessGroups = true

func ownProcessGroup() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setpgid: true}
}

// killGroup can fail only if the group has just ended.
func killGroup(leader int) { _ = syscall.Kill(-leader, syscall.SIGKILL) }

// writeWrapper writes a script and makes its pipe. It holds off forks meanwhile, because
// a child that inherited the open file would make running it fail as "text file busy".
func writeWrapper(path, content string) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	return cmp.Or(os.WriteFile(path, []byte(content), 0o700), unix.Mkfifo(path+pipeSuffix, 0o600))
}
