package process

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// wrapperScript stands in for a binary that envtest starts, since envtest
// reveals neither process ids nor exit statuses. It registers with the janitor,
// turns envtest's SIGTERM into $signal, and records an exit that nobody asked for.
// envtest's --help probe has no process group of its own, so it must not register.
const wrapperScript = `
[ "$1" = --help ] && exec "$binary" "$@"
stopping= child=
trap 'stopping=1; kill -s "$signal" "$child" 2>/dev/null' TERM
exec 3>>"$dir/` + journalName + `" && echo "+ $$" >&3 || exit
if [ -e "$dir/` + gateName + `" ]; then
	"$binary" "$@" 3>&- &
	child=$!
	[ -n "$stopping" ] && kill -s "$signal" "$child"
	while wait "$child" 2>/dev/null; status=$?; kill -0 "$child" 2>/dev/null; do :; done
	[ -n "$stopping" ] || echo "$status" >"$status_file"
fi
echo "- $$" >&3
kill -s KILL -- "-$$"
`

// A shell reports a fatal signal as its number plus signalExitBase.
const (
	signalExitBase = 128
	lastSignal     = 31
)

// A Wrapper is an executable that runs a binary under a Guard.
type Wrapper struct {
	// Path is what to run. It is the binary itself if Unguarded is set.
	Path string
	// Unguarded is the reason why there is no wrapper, or nil.
	Unguarded error
	// Log is where the caller sends the output.
	Log *Log

	statusFile string
}

// WrapOptions say how a wrapped binary runs.
type WrapOptions struct {
	// Graceful passes SIGTERM on, which otherwise kills the binary outright.
	Graceful bool
	// Env holds variables of the form NAME=value to add.
	Env []string
}

// Wrap returns a stand-in for binary.
func (g *Guard) Wrap(binary string, log *Log, options WrapOptions) *Wrapper {
	w := &Wrapper{Path: binary, Unguarded: g.unguarded, Log: log, statusFile: filepath.Join(g.dir, log.name+".status")}
	if w.Unguarded != nil {
		return w
	}
	signal := "KILL"
	if options.Graceful {
		signal = "TERM"
	}
	var exports string
	for _, variable := range options.Env {
		exports += "export " + Quote(variable) + "\n"
	}
	script := fmt.Sprintf("#!%s\n%sbinary=%s signal=%s dir=%s status_file=%s%s",
		g.shell, exports, Quote(binary), signal, Quote(g.dir), Quote(w.statusFile), wrapperScript)
	path, err := g.placeExecutable("guard-"+log.name, script)
	if err != nil {
		w.Unguarded = fmt.Errorf("found no folder that allows running a script: %w", err)
		return w
	}
	w.Path = path
	return w
}

// placeExecutable falls back on other folders, since ours may be mounted noexec.
func (g *Guard) placeExecutable(name, script string) (string, error) {
	place := func(dir string) (string, error) {
		path := filepath.Join(dir, name)
		if err := writeExecutable(path, script); err != nil {
			return "", err
		}
		return exec.LookPath(path)
	}
	path, firstErr := place(g.dir)
	if firstErr == nil {
		return path, nil
	}
	cache, _ := os.UserCacheDir()
	for _, parent := range []string{cache, os.Getenv("GOTMPDIR"), "/var/tmp"} {
		if !filepath.IsAbs(parent) {
			continue
		}
		dir, err := os.MkdirTemp(parent, "kcmenv-guard-")
		if err != nil {
			continue
		}
		g.Adopt(dir)
		if path, err := place(dir); err == nil {
			return path, nil
		}
	}
	return "", firstErr
}

// AbortWrappers stops the wrapped binaries, and turns away whatever starts
// later. It interrupts a start that envtest is waiting for.
func (g *Guard) AbortWrappers() {
	_ = os.Remove(filepath.Join(g.dir, gateName)) // Close is the backstop for this and the signals.
	for pid := range g.registry.running() {
		if p, err := os.FindProcess(pid); err == nil {
			_ = errors.Join(p.Signal(syscall.SIGTERM), p.Release())
		}
	}
}

// TakeExitError describes how the binary ended, if it did so unasked since the
// last call. Otherwise it returns nil.
func (w *Wrapper) TakeExitError() error {
	content, err := os.ReadFile(w.statusFile)
	if err != nil {
		return nil //nolint:nilerr // No file means no such exit.
	}
	_ = os.Remove(w.statusFile)
	code := strings.TrimSpace(string(content))
	status := "exit status " + code
	if n, _ := strconv.Atoi(code); n > signalExitBase && n <= signalExitBase+lastSignal {
		status = "signal: " + syscall.Signal(n-signalExitBase).String()
	}
	return ExitError{name: w.Log.name, status: status, excerpt: Excerpt(w.Log.Text())}
}
