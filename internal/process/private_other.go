//go:build !unix

package process

import (
	"io/fs"
	"os"
)

// isOwn is always true here, because each user has a temporary folder of their own.
func isOwn(fs.FileInfo) bool { return true }

func socketParents() []string { return []string{os.TempDir()} }
