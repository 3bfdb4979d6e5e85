// Package private tells whether a folder in a shared place, such as /tmp, can be trusted.
package private

import "os"

// IsFolder reports whether path is a folder, and not a link to one, that only this user can open.
// Anybody can make a folder of an expected name, but not one that belongs to this user.
func IsFolder(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && isOwn(info)
}
