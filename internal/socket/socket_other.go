//go:build !unix

package socket

import (
	"io/fs"
	"os"
)

func parents() []string { return []string{os.TempDir()} }

// isPrivate is always so here, where each user has a temporary folder of their own.
func isPrivate(fs.FileInfo) bool { return true }
