//go:build !unix

package socket

import "os"

func parents() []string { return []string{os.TempDir()} }
