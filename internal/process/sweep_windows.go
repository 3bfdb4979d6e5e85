package process

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/windows"
)

// sweepBeside removes the folders of Guards whose process has crashed, since Windows has no clean-up
// process to do that. A live Guard has its journal open. Whatever cannot be removed is left for the next time.
func sweepBeside(dir, pattern string) {
	parent := filepath.Dir(dir)
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		other := filepath.Join(parent, entry.Name())
		if ours, _ := filepath.Match(pattern+"[0-9]*", entry.Name()); ours && isUnused(filepath.Join(other, journalName)) {
			_ = os.RemoveAll(other)
		}
	}
}

// isUnused reports whether a file exists, and no process has it open.
func isUnused(path string) bool {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return false
	}
	const shareNothing = 0
	handle, err := windows.CreateFile(name, windows.GENERIC_READ, shareNothing, nil, windows.OPEN_EXISTING, windows.FILE_ATTRIBUTE_NORMAL, 0)
	return err == nil && windows.CloseHandle(handle) == nil
}
