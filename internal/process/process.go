package process

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
)

const logPoll = 5 * time.Millisecond

// registerScript enters the process in the registry before it becomes the real
// program, so that the clean-up process cannot miss it.
const registerScript = `echo "+ $$" >>"$0/` + journalName + `" && [ -e "$0/` + gateName + `" ] && exec "$@"`

// A Command describes a process to start.
type Command struct {
	Path string
	Args []string
	Dir  string
	// Env is added to this process's environment.
	Env []string
	// Log receives both output streams, and Out and Err a copy of one each.
	Log      *Log
	Out, Err io.Writer
}

// A Process is a started Command.
type Process struct {
	cmd  *exec.Cmd
	log  *Log
	done chan struct{}
	// offset is where its output begins in the log, and seen is how much of that newLines has returned.
	offset, seen int64
}

// Start starts a process, in a group of its own, under the Guard.
func (g *Guard) Start(c Command) (*Process, error) {
	cmd := exec.Command(c.Path, c.Args...)
	if g.Wraps() {
		cmd = exec.Command(g.shell, append([]string{"-c", registerScript, g.dir, c.Path}, c.Args...)...)
	}
	cmd.Dir = c.Dir
	cmd.Env = append(cmd.Environ(), c.Env...)
	cmd.Stdout, cmd.Stderr = c.Log.Tee(c.Out), c.Log.Tee(c.Err)
	cmd.SysProcAttr = ownProcessGroup()
	// A grandchild that keeps the output pipes open must not hold up Wait.
	cmd.WaitDelay = time.Second

	p := &Process{cmd: cmd, log: c.Log, offset: c.Log.Size(), done: make(chan struct{})}
	if err := cmd.Start(); err != nil {
		return nil, fmt.Errorf("start %s: %w", c.Log.name, err)
	}
	// Where nothing can be guarded, Unguarded has said so already.
	if err := g.Enlist(cmd.Process.Pid); err != nil && g.unguarded == nil {
		fmt.Fprintf(c.Log.Tee(nil), "kcmenv: %s: %v\n", UnguardedWarning, err)
	}
	ended := g.noteRunning(c.Log, cmd.Process.Pid)
	go func() {
		defer close(p.done)
		defer ended()
		_ = cmd.Wait() // ProcessState has the outcome.
		g.registry.remove(cmd.Process.Pid)
	}()
	return p, nil
}

// Run starts a process and waits for it to succeed.
func (g *Guard) Run(ctx context.Context, c Command) error {
	p, err := g.Start(c)
	if err != nil {
		return err
	}
	if err = p.WaitOrKill(ctx); err == nil {
		return context.Cause(ctx)
	} else if p.cmd.ProcessState.Success() {
		return nil
	}
	return err
}

// RunWith runs a process, and the tasks beside it, until ctx ends or any of them fails. The end of ctx is no error.
func (g *Guard) RunWith(ctx context.Context, c Command, tasks ...func(context.Context, *Process) error) error {
	if ctx.Err() != nil {
		return nil //nolint:nilerr // An interruption is no failure.
	}
	running, err := g.Start(c)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return running.WaitOrKill(ctx) })
	for _, task := range tasks {
		group.Go(func() error {
			if err := task(ctx, running); ctx.Err() == nil {
				return err
			}
			return nil
		})
	}
	return group.Wait()
}

// WaitOrKill returns an ExitError if the process exits by itself. If ctx ends
// first, it kills the process and its children, waits for that, and returns nil.
func (p *Process) WaitOrKill(ctx context.Context) error { return p.WaitOrTerminate(ctx, 0) }

// WaitOrTerminate is WaitOrKill that first sends SIGTERM, and gives the process some time to obey.
func (p *Process) WaitOrTerminate(ctx context.Context, patience time.Duration) error {
	select {
	case <-p.done:
	case <-ctx.Done():
	}
	select {
	case <-p.done:
		return ExitError{
			Signaled: !p.cmd.ProcessState.Exited(), Code: p.cmd.ProcessState.ExitCode(),
			name: p.log.name, status: p.cmd.ProcessState.String(), excerpt: Excerpt(p.log.From(p.offset)),
		}
	default:
	}
	if patience > 0 && p.cmd.Process.Signal(syscall.SIGTERM) == nil {
		select {
		case <-p.done:
			return nil
		case <-time.After(patience):
		}
	}
	killGroup(p.cmd.Process.Pid)
	<-p.done
	return nil
}

// AwaitLog gives ready the lines that the process has logged since the last call, until it accepts them.
func (p *Process) AwaitLog(ctx context.Context, ready func(lines string) (bool, error)) error {
	for {
		if ok, err := ready(p.newLines()); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(logPoll):
		}
	}
}

// newLines returns the whole lines that the process has logged since the last call.
func (p *Process) newLines() string {
	text := p.log.From(p.offset + p.seen)
	text = text[:strings.LastIndexByte(text, '\n')+1]
	p.seen += int64(len(text))
	return text
}

// An ExitError is the end of a process that nobody had asked to stop.
type ExitError struct {
	// Signaled is set if a signal ended it.
	Signaled bool
	// Code is the exit status of a Process that was not signalled.
	Code int

	name, status, excerpt string
}

func (e ExitError) Error() string {
	return fmt.Sprintf("%s exited (%s)%s", e.name, e.status, e.excerpt)
}
