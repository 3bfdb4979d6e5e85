//go:build !unix

package standin

import "os"

func launcherID() int { return os.Getppid() }
