//go:build unix

package process

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

var shell = flag.String("shell", "/bin/sh", "the shell that runs the guard's scripts")

// family is a program with a child, both of which mention their folder.
func family(t *testing.T) (dir, program string) {
	dir = filepath.Join(t.TempDir(), `it's "a" $dir`)
	return dir, kit.WriteFile(t, filepath.Join(dir, "program"), "#!/bin/sh\n(echo started; sleep 600; :) &\nwait\n")
}

func kill(p *Process) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = p.WaitOrKill(ctx)
}

// launch starts a wrapped program as envtest would, with its output in the log "program".
func launch(t *testing.T, guard *Guard, options WrapOptions, program string, args ...string) (*Wrapper, *exec.Cmd) {
	log, err := guard.Log("program")
	kit.Must(t, err)
	options.LogOut, options.LogErr = true, true
	wrapper, err := guard.Wrap(program, log, options)
	kit.Must(t, err)
	cmd := exec.Command(wrapper.Path, args...)
	cmd.SysProcAttr = ownProcessGroup()
	kit.Must(t, cmd.Start())
	t.Cleanup(func() { _, _ = wrapper.Close(), cmd.Wait() })
	return wrapper, cmd
}

func awaitStarted(t *testing.T, log *Log) {
	kit.Eventually(t, func() error { return kit.Lacks(log.Text(), "started") })
}

func TestClosingEndsChildrenAndRemovesFolders(t *testing.T) {
	dir, program := family(t)
	tmp, bystander := t.TempDir(), t.TempDir()
	guard, err := newGuard(tmp, "run", *shell)
	kit.Must(t, errors.Join(err, guard.Unguarded()))
	log, err := guard.Log("program")
	kit.Must(t, err)
	p, err := guard.Start(Command{Path: program, Log: log})
	kit.Must(t, err)
	awaitStarted(t, log)
	guard.Adopt(filepath.Dir(kit.WriteFile(t, filepath.Join(tmp, "adopted", "file"), "")))
	guard.Adopt(bystander + "\nsuffix")

	kit.Must(t, errors.Join(guard.Close(), guard.Close()))
	kit.WantError(t, p.WaitOrKill(t.Context()), "program exited (signal: killed)")
	kit.Eventually(t, func() error {
		return errors.Join(kit.Leftovers(t, tmp), kit.Unless(len(kit.Processes(t, dir)) == 0, "the program's child runs on"))
	})
	if _, err := os.Stat(bystander); err != nil {
		t.Errorf("a name with a line break removed another folder: %v", err)
	}
}

// A test's own clean-up, or a script's, may be quicker than the clean-up process.
func TestClosingEndsChildrenWhoseFolderIsAlreadyGone(t *testing.T) {
	dir, program := family(t)
	guard, err := newGuard(t.TempDir(), "run", *shell)
	kit.Must(t, err)
	log, err := guard.Log("program")
	kit.Must(t, err)
	started, err := guard.Start(Command{Path: program, Log: log})
	kit.Must(t, err)
	defer kill(started)
	launch(t, guard, WrapOptions{}, program)
	kit.Eventually(t, func() error { return kit.Lacks(log.Text(), "started\nstarted") })

	kit.Must(t, errors.Join(os.RemoveAll(guard.Dir()), guard.Close()))
	kit.Eventually(t, func() error {
		left := kit.Processes(t, dir)
		return kit.Unless(len(left) == 0, "still running: %v", left)
	})
}

func TestAGroupThatEndedIsForgotten(t *testing.T) {
	guard, err := newGuard(t.TempDir(), "run", *shell)
	kit.Must(t, err)
	log, err := guard.Log("program")
	kit.Must(t, err)
	kit.Must(t, guard.Run(t.Context(), Command{Path: "true", Log: log}))
	_, wrapped := launch(t, guard, WrapOptions{}, "true")
	_ = wrapped.Wait() // It ends by killing its own group.

	// The bystander stands for a later process that got the id of one that ended.
	bystander := exec.Command("cat")
	bystander.SysProcAttr = ownProcessGroup()
	input, err := bystander.StdinPipe()
	kit.Must(t, errors.Join(err, bystander.Start()))
	_, err = fmt.Fprintln(guard.registry.journal, "+", bystander.Process.Pid)
	kit.Must(t, err)
	guard.registry.remove(bystander.Process.Pid)

	if running := guard.registry.running(); len(running) > 0 {
		t.Errorf("still registered: %v", running)
	}
	kit.Must(t, errors.Join(guard.Close(), input.Close(), bystander.Wait()))
}

func TestNothingStartsOnceCleanUpHasBegun(t *testing.T) {
	guard, err := newGuard(t.TempDir(), "run", *shell)
	kit.Must(t, err)
	defer guard.Close()
	log, err := guard.Log("program")
	kit.Must(t, errors.Join(err, os.Remove(filepath.Join(guard.Dir(), gateName))))
	kit.WantError(t, guard.Run(t.Context(), Command{Path: "echo", Args: []string{"started"}, Log: log}), "program exited")
	_, wrapped := launch(t, guard, WrapOptions{}, "echo", "started")
	_ = wrapped.Wait()
	if log.Text() != "" {
		t.Errorf("a program ran, and printed %q", log.Text())
	}
}

func TestWithoutAShellItRunsUnguardedAndSaysSo(t *testing.T) {
	dir, program := family(t)
	tmp := t.TempDir()
	guard, err := newGuard(tmp, "run", filepath.Join(tmp, "no-sh"))
	kit.Must(t, err)
	kit.WantError(t, guard.Unguarded(), "no-sh")
	log, err := guard.Log("program")
	kit.Must(t, err)
	_, err = guard.Wrap(program, log, WrapOptions{})
	kit.WantError(t, err, "no-sh")
	p, err := guard.Start(Command{Path: program, Log: log})
	kit.Must(t, err)
	awaitStarted(t, log)
	kill(p)
	kit.Must(t, errors.Join(guard.Close(), kit.Leftovers(t, tmp)))
	kit.Eventually(t, func() error { return kit.Unless(len(kit.Processes(t, dir)) == 0, "the program's child runs on") })
}

func TestWrapperReportsHowTheBinaryEnded(t *testing.T) {
	guard, err := newGuard(t.TempDir(), "run", *shell)
	kit.Must(t, err)
	defer guard.Close()
	run := func(script string) error {
		wrapper, cmd := launch(t, guard, WrapOptions{}, "/bin/sh", "-c", script)
		_ = cmd.Wait()
		return wrapper.Close()
	}
	kit.WantError(t, run(`echo "it's here"; exit 7`), "program exited (exit status 7):\n  it's here")
	kit.WantError(t, run(`kill -s KILL $$`), "signal: killed", "with no output")
	kit.WantError(t, run(`exit 255`), "exit status 255")
	kit.WantError(t, run(`exit 0`), "exit status 0")
	guard.AbortWrappers()
	if err := run("echo too late"); err != nil || strings.Contains(guard.Logs()[0].Text(), "too late") {
		t.Errorf("the binary ran after the abort: %v", err)
	}
}

func TestOnlyAnEndThatNobodyAskedForIsADeath(t *testing.T) {
	for name, test := range map[string]struct {
		end  func(*Wrapper, *os.Process) error
		dies bool
	}{
		"SIGTERM to the wrapper": {func(_ *Wrapper, p *os.Process) error { return p.Signal(syscall.SIGTERM) }, false},
		"SIGTERM to the group":   {func(_ *Wrapper, p *os.Process) error { return syscall.Kill(-p.Pid, syscall.SIGTERM) }, false},
		"Close":                  {func(w *Wrapper, _ *os.Process) error { return w.Close() }, false},
		"SIGKILL to the wrapper": {func(_ *Wrapper, p *os.Process) error { return p.Kill() }, true},
		"SIGKILL to the group":   {func(_ *Wrapper, p *os.Process) error { return syscall.Kill(-p.Pid, syscall.SIGKILL) }, true},
	} {
		t.Run(name, func(t *testing.T) {
			dir, program := family(t)
			guard, err := newGuard(t.TempDir(), "run", *shell)
			kit.Must(t, err)
			defer guard.Close()
			var deaths kit.Buffer
			wrapper, cmd := launch(t, guard, WrapOptions{Died: func(err error) { fmt.Fprintln(&deaths, err) }}, program)
			awaitStarted(t, guard.Logs()[0])
			kit.Must(t, test.end(wrapper, cmd.Process))
			if test.dies {
				deaths.AwaitLine(t, "program exited (signal: killed)")
			}
			kit.Eventually(t, func() error { return kit.Unless(len(kit.Processes(t, dir)) == 0, "the program or its child runs on") })
			if err := wrapper.Close(); (err != nil) != test.dies || (deaths.String() != "") != test.dies {
				t.Errorf("Close returned %v, and the deaths are %q", err, &deaths)
			}
		})
	}
}

func TestExcerptPrefersErrorsToUsageText(t *testing.T) {
	usage := strings.Repeat("  --some-flag string\n", 100)
	for output, want := range map[string]string{
		"flag provided but not defined: -x\n" + usage: ":\n  flag provided but not defined: -x",
		"I1225 fine\nE1225 broken\nI1225 fine\n":      ":\n  E1225 broken",
		"one\ntwo\n":                                  ":\n  one\n  two",
		"\n":                                          ", with no output",
	} {
		if got := Excerpt(output); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
