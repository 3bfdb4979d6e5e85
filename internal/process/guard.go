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

// cleanUpScript is the clean-up process. It reads folder names from a pipe, which the kernel
// closes however the parent ends. It then kills the process groups that the registry, on
// descriptor 3, lists as running, and removes the folders.
//
// "kill -KILL -ID" is the only form for a group that every shell takes: BusyBox
// rejects "--", and after "-s KILL" dash demands it.
const cleanUpScript = `trap '' HUP INT TERM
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
for id in $running; do kill -KILL "-$id"; done
rm -rf -- "$@" || rm -rf -- "$@" || { sleep 1; rm -rf -- "$@"; }
`

// UnguardedWarning is logged, with the reason, when there is no clean-up process.
const UnguardedWarning = "running unguarded, so the control plane keeps running if this process ends without Stop"

// A Guard owns a temporary folder and the processes started through it. A small clean-up process
// kills the processes and removes the folder when the Guard is closed, or when this process ends in any way.
// On Windows, a job object kills the processes, and the next Guard removes the folder of one that crashed.
type Guard struct {
	dir      string
	shell    string
	registry *registry

	// pipe is the clean-up process's input, and cleaned is closed once that process has exited.
	pipe    io.WriteCloser
	cleaned chan struct{}
	// unguarded says why there is neither a clean-up process nor a job.
	unguarded error
	wrapped   atomic.Int64

	mu sync.Mutex
	// job is nil except on Windows, and there after Close.
	job     *job
	adopted []string
	logs    []*Log
	// pids holds the name of each running program, by its process id.
	pids map[int]string

	// teeMu serializes writes to the caller's writers, which several processes may share.
	teeMu sync.Mutex
}

// NewGuard makes a folder as os.MkdirTemp does, and guards it. Where no clean-up
// process can be run, the Guard still works, and Unguarded gives the reason.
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
	g := &Guard{dir: dir, shell: shell, pids: map[int]string{}}
	if g.registry, err = newRegistry(dir); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	if hasProcessGroups {
		g.unguarded = g.startCleaner()
	} else {
		g.job, g.unguarded = newJob()
		sweepBeside(dir, pattern)
	}
	return g, nil
}

func (g *Guard) startCleaner() error {
	// The file is opened again, because the clean-up process needs a reading position of its own.
	journal, err := os.Open(filepath.Join(g.dir, journalName))
	if err != nil {
		return err
	}
	defer journal.Close()
	cleaner := exec.Command(g.shell, "-c", cleanUpScript, "kcmenv-clean-up", g.dir)
	cleaner.ExtraFiles = []*os.File{journal}
	// Its own group keeps it alive when the terminal signals ours.
	cleaner.SysProcAttr = ownProcessGroup()
	pipe, err := cleaner.StdinPipe()
	if err != nil {
		return err
	}
	if err := cleaner.Start(); err != nil {
		return err
	}
	g.pipe, g.cleaned = pipe, make(chan struct{})
	// This goroutine also keeps the pipe reachable. If the caller kept nothing but a config,
	// Go's garbage collector would otherwise close the pipe, and so end the cluster.
	go func() {
		defer close(g.cleaned)
		_ = cleaner.Wait() // Close reports whatever it failed to remove.
	}()
	return nil
}

// Dir returns the guarded folder.
func (g *Guard) Dir() string { return g.dir }

// Unguarded returns why processes would survive a crash of this one, or nil.
func (g *Guard) Unguarded() error { return g.unguarded }

// Wraps reports whether processes are guarded by scripts. If not, they must be given to Enlist.
func (g *Guard) Wraps() bool { return hasProcessGroups && g.unguarded == nil }

// Enlist has a process that was started without a script killed when this one ends, or else says why it cannot.
func (g *Guard) Enlist(pid int) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.job == nil {
		return g.unguarded
	}
	return g.job.add(pid)
}

// Adopt adds a folder that was made elsewhere to those that the Guard removes.
func (g *Guard) Adopt(dir string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.adopted = append(g.adopted, dir)
	// The clean-up process would read a name with a line break as two other names.
	if g.pipe != nil && !strings.Contains(dir, "\n") {
		_, _ = fmt.Fprintln(g.pipe, dir) // Close removes it even if that process has died.
	}
}

// Close kills whatever still runs and removes the folders. It may be called more than once.
func (g *Guard) Close() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	var errs []error
	for _, log := range g.logs {
		errs = append(errs, log.file.Close())
	}
	if g.pipe != nil {
		_ = g.pipe.Close()
		<-g.cleaned
	}
	if g.job != nil {
		errs = append(errs, g.job.close())
	}
	errs = append(errs, g.registry.close())
	for _, dir := range append(g.adopted, g.dir) {
		errs = append(errs, os.RemoveAll(dir))
	}
	g.logs, g.pipe, g.job, g.adopted = nil, nil, nil, nil
	return errors.Join(errs...)
}

// Quote returns s as a single word for a POSIX shell.
func Quote(s string) string {
	return "'" + strings.ReplaceAll(s, "'", `'"'"'`) + "'"
}
