//go:build !unix

package process

import (
	"errors"
	"os"
	"syscall"
)

const hasProcessGroups = false

func ownProcessGroup() *syscall.SysProcAttr { return nil }

func killGroup(leader int) {
	if p, err := os.FindProcess(leader); err == nil {
		_, _ = p.Kill(), p.Release() // It fails only if the process has just ended.
	}
}

func writeWrapper(_, _ string) error { return errors.ErrUnsupported }
