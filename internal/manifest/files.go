// Package manifest reads Kubernetes objects from YAML and JSON files. It reads the
// whole of a file, or returns an error that names it.
package manifest

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// Files returns the manifests directly in a folder, or else the path itself. Like
// kubectl, it does not descend, because a sub-folder may hold another variant.
func Files(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return []string{path}, nil
	}
	entries, err := os.ReadDir(path)
	var files []string
	for _, entry := range entries {
		if !entry.IsDir() && HasManifestName(entry.Name()) {
			files = append(files, filepath.Join(path, entry.Name()))
		}
	}
	return files, err
}

// HasManifestName reports whether a file's name has a manifest's extension. It rejects the files
// that macOS and Emacs put beside a manifest.
func HasManifestName(path string) bool {
	name := strings.ToLower(filepath.Base(path))
	return slices.Contains([]string{".yaml", ".yml", ".json"}, filepath.Ext(name)) && !strings.HasPrefix(name, "._") && !strings.HasPrefix(name, ".#")
}
