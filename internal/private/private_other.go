//go:build !unix

package private

import "io/fs"

// isOwn is always true here, because each user has a temporary folder of their own.
func isOwn(fs.FileInfo) bool { return true }
