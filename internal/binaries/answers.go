package binaries

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	// smallestReal is below the size of any real binary here, and far above that of a script.
	smallestReal = 10 << 20
	// answersFolder is outside the store, because a run that fetches nothing must not create the
	// store. If that run were root's, the user could no longer write to it.
	answersFolder = "kcmenv-answers"
)

// An identity changes whenever its file does.
type identity struct {
	Path           string
	Size, Modified int64
	Mode           os.FileMode
}

// An answer is what a binary printed. It is kept in the user's cache folder, because
// each start of a Kubernetes binary costs a tenth of a second.
type answer struct {
	Binary identity
	Output string
}

// identify fails for a script, and for a version manager's shim, which is a link to a program
// of another name. What those print can change while they stay the same.
func identify(name, path string) (identity, bool) {
	path, err := exec.LookPath(path)
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err == nil {
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil || !strings.HasPrefix(filepath.Base(path), name) {
		return identity{}, false
	}
	info, err := os.Stat(path)
	if err != nil || info.Size() < smallestReal {
		return identity{}, false
	}
	return identity{Path: path, Size: info.Size(), Modified: info.ModTime().UnixNano(), Mode: info.Mode()}, true
}

// Ask is like Output, for a question such as --version to which the binary always gives the same answer.
// It runs the binary only if the answer is not remembered.
func Ask(ctx context.Context, name, path string, args ...string) (string, error) {
	binary, lasting := identify(name, path)
	cache, err := os.UserCacheDir()
	if !lasting || err != nil {
		return Output(ctx, path, args...)
	}
	file := filepath.Join(cache, answersFolder, fmt.Sprintf("%x.json", sha256.Sum256(fmt.Append(nil, binary.Path, args))))
	if known := readAnswer(file); known.Binary == binary {
		return known.Output, nil
	}
	output, err := Output(ctx, path, args...)
	if err == nil {
		remember(file, answer{Binary: binary, Output: output})
	}
	return output, err
}

// Help returns what a real binary prints for --help, or "" if it has to be run each time.
func Help(ctx context.Context, name, path string) string {
	if _, lasting := identify(name, path); !lasting {
		return ""
	}
	help, _ := Ask(ctx, name, path, "--help") // Whoever runs it next reports the failure.
	return help
}

// readAnswer returns the zero value for a file that is missing, damaged or half written.
func readAnswer(file string) (known answer) {
	if content, err := os.ReadFile(file); err != nil || json.Unmarshal(content, &known) != nil {
		return answer{}
	}
	return known
}

// remember stores an answer, and drops those of binaries that no longer exist. It ignores
// failures, which only cost the next caller some time.
func remember(file string, a answer) {
	dir := filepath.Dir(file)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		other := filepath.Join(dir, entry.Name())
		if path := readAnswer(other).Binary.Path; path != "" {
			if _, err := os.Stat(path); os.IsNotExist(err) {
				_ = os.Remove(other)
			}
		}
	}
	if content, err := json.Marshal(a); err == nil && os.MkdirAll(dir, 0o755) == nil {
		_ = os.WriteFile(file, content, 0o644)
	}
}
