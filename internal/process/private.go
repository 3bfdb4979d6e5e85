package process

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const socketName = "socket"

// IsPrivate reports whether path is a folder, and not a link to one, that only this user can open.
// Anybody can make a folder of an expected name, but not one that belongs to this user.
func IsPrivate(path string) bool {
	info, err := os.Lstat(path)
	return err == nil && info.IsDir() && isOwn(info)
}

func socketPrefix(label string) string { return fmt.Sprintf("kcmenv-%d-%s-", os.Getuid(), label) }

// Listen opens a Unix socket in a new, private folder, which the Guard removes.
func (g *Guard) Listen(label string) (*net.UnixListener, error) {
	var errs []error
	for _, parent := range socketParents() {
		dir, err := os.MkdirTemp(parent, socketPrefix(label))
		if err == nil {
			g.Adopt(dir)
			return net.ListenUnix("unix", &net.UnixAddr{Name: filepath.Join(dir, socketName)})
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}

// FindSockets returns the paths of this user's sockets with a label. Some may have no listener any more.
func FindSockets(label string) (paths []string) {
	for _, parent := range slices.Compact(socketParents()) {
		entries, _ := os.ReadDir(parent) // A folder that cannot be read offers nothing.
		for _, entry := range entries {
			dir := filepath.Join(parent, entry.Name())
			if strings.HasPrefix(entry.Name(), socketPrefix(label)) && IsPrivate(dir) {
				paths = append(paths, filepath.Join(dir, socketName))
			}
		}
	}
	return paths
}
