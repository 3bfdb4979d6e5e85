// Package process runs child processes that cannot outlive their parent, and
// keeps their logs.
package process

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
)

// janitorScript reads folder names until its input ends, which the kernel
// arranges however the parent dies. It then kills the process groups that the
// registry, on descriptor 3, lists as running, and removes the folders.
const janitorScript = `trap '' HUP INT TERM
PATH=/usr/bin:/bin:$PATH
while IFS= read -r dir; do set -- "$@" "$dir"; done
rm -f -- "$1/` + gateName + `"
running=
while read -r sign id; do
	others=
	for other in $running; do [ "$other" = "$id" ] || others="$others $other"; done
	running=$others
	[ "$sign" = + ] && running="$running $id"
done <&3
for id in $running; do kill -s KILL -- "-$id"; done
rm -rf -- "$@" || rm -rf -- "$@" || { sleep 1; rm -rf -- "$@"; }
`

// UnguardedWarning goes with the reason why a process has no guard.
const UnguardedWarning = "running unguarded, so the control plane keeps running if this process ends without Stop"

// A Guard owns a temporary folder and the processes started through it. They
// go when it is closed, or when this process ends in any way.
type Guard struct {
	dir      string
	shell    string
	registry *registry

	lifeline io.WriteCloser
	// swept is closed once the janitor has exited.
	swept     chan struct{}
	unguarded error
	wrapped   atomic.Int64

	mu      sync.Mutex
	adopted []string
	logs    []*Log

	// teeMu serializes writes to the caller's writers, which several processes may share.
	teeMu sync.Mutex
}

// NewGuard makes a folder as os.MkdirTemp does, and guards it. Where guarding
// is impossible the Guard still works, and Unguarded gives the reason.
func NewGuard(parent, pattern string) (*Guard, error) {
	return newGuard(parent, pattern, "/bin/sh")
}

func newGuard(parent, pattern, shell string) (*Guard, error) {
	dir, err := os.MkdirTemp(parent, pattern)
	if err != nil {
		return nil, err
	}
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	g := &Guard{dir: dir, shell: shell}
	if g.registry, err = newRegistry(dir); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	g.unguarded = g.startJanitor()
	return g, nil
}

func (g *Guard) startJanitor() error {
	if !hasProcessGroups {
		return errors.New("this system has no process groups")
	}
	// Opened anew, since the janitor needs a reading position of its own.
	journal, err := os.Open(filepath.Join(g.dir, journalName))
	if err != nil {
		return err
	}
	defer journal.Close()
	janitor := exec.Command(g.shell, "-c", janitorScript, "kcmenv-janitor", g.dir)
	janitor.ExtraFiles = []*os.File{journal}
	// Its own group keeps it alive when the terminal signals ours.
	janitor.SysProcAttr = ownProcessGroup()
	lifeline, err := janitor.StdinPipe()
	if err != nil {
		return err
	}
	if err := janitor.Start(); err != nil {
		return err
	}
	g.lifeline, g.swept = lifeline, make(chan struct{})
	// This also keeps the lifeline from being collected, and so closed, when the caller keeps nothing but a config.
	go func() {
		defer close(g.swept)
		_ = janitor.Wait() // Close reports whatever the janitor failed to remove.
	}()
	return nil
}

// Dir returns the guarded folder.
func (g *Guard) Dir() string { return g.dir }

// Unguarded returns why processes would survive a crash of this one, or nil.
func (g *Guard) Unguarded() error { return g.unguarded }

// Adopt adds a folder that was made elsewhere to those that the Guard removes.
func (g *Guard) Adopt(dir string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.adopted = append(g.adopted, dir)
	// The janitor would read a name with a line break as two other names.
	if g.lifeline != nil && !strings.Contains(dir, "\n") {
		_, _ = fmt.Fprintln(g.lifeline, dir) // Close removes it even if the janitor has died.
	}
}

// Close kills whatever still runs and removes the folders. It is repeatable.
func (g *Guard) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var errs []error
	for _, log := range g.logs {
		errs = append(errs, log.file.Close())
	}
	if g.lifeline != nil {
		_ = g.lifeline.Close()
		<-g.swept
	}
	errs = append(errs, g.registry.close())
	for _, dir := range append(g.adopted, g.dir) {
		errs = append(errs, os.RemoveAll(dir))
	}
	g.logs, g.lifeline, g.adopted = nil, nil, nil
	return errors.Join(errs...)
}

// Quote returns s as a single word for a POSIX shell.
func Quote(s string) string {
	return "'" + strings.ReplaceAll(s, "'", `'"'"'`) + "'"
}
