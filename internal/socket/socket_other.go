//go:build !unix

package socket

import (
	"io/fs"
	"os"
)

func parents() []string { return []string{os.TempDir()} }

// isPrivate is always true on these systems, where each user has their own temporary folder.
func isPrivate(fs.FileInfo) bool { return true }
