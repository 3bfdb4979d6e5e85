// Package socket lets kcmenv's processes reach each other through Unix sockets that only
// their user can open.
package socket

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/private"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const fileName = "socket"

func prefix(label string) string { return fmt.Sprintf("kcmenv-%d-%s-", os.Getuid(), label) }

// Listen opens a socket in a new, private folder. The Guard removes the folder when it cleans up.
func Listen(guard *process.Guard, label string) (*net.UnixListener, error) {
	var errs []error
	for _, parent := range parents() {
		dir, err := os.MkdirTemp(parent, prefix(label))
		if err == nil {
			guard.Adopt(dir)
			return net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, fileName)})
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

// Find returns the paths of this user's sockets with a label. Some may have no listener any more.
func Find(label string) (paths []string) {
	for _, parent := range slices.Compact(parents()) {
		entries, _ := os.ReadDir(parent) // A folder that cannot be read offers nothing.
		for _, entry := range entries {
			if dir := filepath.Join(parent, entry.Name()); strings.HasPrefix(entry.Name(), prefix(label)) && private.IsFolder(dir) {
				paths = append(paths, filepath.Join(dir, fileName))
			}
		}
	}
	return paths
}
