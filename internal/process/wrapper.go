package process

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

// wrapperScript runs a binary that envtest starts, because envtest reveals neither process ids
// nor exit statuses. It registers with the clean-up process, and turns envtest's SIGTERM into
// $signal. It reports on a named pipe, which closes if the script itself is killed.
const wrapperScript = `
stopping= child=
exec 3>>"$dir/` + journalName + `" 4<>"$0` + pipeSuffix + `" && echo "+ $$" >&3 || exit
trap 'stopping=1; echo stopping >&4; kill -s "$signal" "$child" 2>/dev/null' TERM
echo "started $$" >&4
if [ -e "$dir/` + gateName + `" ]; then
	"$binary" "$@" 3>&- 4>&- &
	child=$!
	echo "runs $child" >&4
	[ -n "$stopping" ] && kill -s "$signal" "$child"
	while wait "$child" 2>/dev/null; status=$?; kill -0 "$child" 2>/dev/null; do :; done
else
	echo stopping >&4
fi
echo "exited $status" >&4
echo "- $$" >&3
kill -KILL "-$$"
`

const (
	pipeSuffix = ".pipe"

	// A shell reports a fatal signal as its number plus signalExitBase.
	signalExitBase = 128
	lastSignal     = 31
)

// A Wrapper is an executable that runs a binary, once, under a Guard.
type Wrapper struct {
	// Path is what to run.
	Path string

	log    *Log
	offset int64
	kill   context.CancelFunc
	done   chan struct{}
	// status says how the binary ended, if nobody had asked it to.
	status string
}

// WrapOptions say how a wrapped binary runs.
type WrapOptions struct {
	// Graceful passes SIGTERM on, which otherwise kills the binary outright.
	Graceful bool
	// LogOut and LogErr send a stream to the log, in place of where the launcher sends it.
	LogOut, LogErr bool
	// SpareFolder is tried, among others, if the Guard's folder is mounted noexec.
	SpareFolder string
	// Died is called as soon as the binary ends without having been asked to.
	Died func(error)
}

// Wrap returns a Wrapper to run in place of binary, if the Guard Wraps. The caller must close it.
func (g *Guard) Wrap(binary string, log *Log, options WrapOptions) (*Wrapper, error) {
	if g.unguarded != nil {
		return nil, g.unguarded
	}
	path, err := g.placeWrapper(fmt.Sprint("guard-", log.name, "-", g.wrapped.Add(1)), g.script(binary, log, options), options.SpareFolder)
	if err != nil {
		return nil, fmt.Errorf("found no folder that allows running a script: %w", err)
	}
	// Without this writer, reading the pipe would reach its end before the script has opened it.
	holder, err := os.OpenFile(path+pipeSuffix, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	reports, err := os.Open(path + pipeSuffix)
	if err != nil {
		_ = holder.Close()
		return nil, err
	}
	closing, kill := context.WithCancel(context.Background())
	context.AfterFunc(closing, func() { _ = holder.Close() })
	w := &Wrapper{Path: path, log: log, offset: log.Size(), kill: kill, done: make(chan struct{})}
	go func() {
		defer close(w.done)
		defer reports.Close()
		if w.status = g.followWrapper(closing, log, reports, holder); w.status != "" && options.Died != nil {
			options.Died(w.exitError())
		}
	}()
	return w, nil
}

func (g *Guard) script(binary string, log *Log, options WrapOptions) string {
	lines, signal := []string{"#!" + g.shell}, "KILL"
	if options.Graceful {
		signal = "TERM"
	}
	if options.LogOut {
		lines = append(lines, "exec >>"+Quote(log.file.Name()))
	}
	if options.LogErr {
		lines = append(lines, "exec 2>>"+Quote(log.file.Name()))
	}
	return fmt.Sprintf("%s\nbinary=%s signal=%s dir=%s%s", strings.Join(lines, "\n"), Quote(binary), signal, Quote(g.dir), wrapperScript)
}

// followWrapper reads a script's reports until it has gone. It returns how the
// binary ended, or "" if it was asked to or never ran.
func (g *Guard) followWrapper(closing context.Context, log *Log, reports, holder *os.File) string {
	group, asked := 0, false
	for lines := bufio.NewScanner(reports); lines.Scan(); {
		word, argument, _ := strings.Cut(lines.Text(), " ")
		switch number, _ := strconv.Atoi(argument); {
		case word == "started":
			group, _ = number, holder.Close()
			defer context.AfterFunc(closing, func() { killGroup(number) })()
		case word == "runs":
			defer g.noteRunning(log, number)()
		case word == "stopping":
			asked = true
		case asked:
			return ""
		case number > signalExitBase && number <= signalExitBase+lastSignal:
			return "signal: " + syscall.Signal(number-signalExitBase).String()
		default:
			return "exit status " + argument
		}
	}
	if group == 0 {
		return ""
	}
	// The script was killed, and the binary must not run on with nobody to stop it.
	killGroup(group)
	g.registry.remove(group)
	if asked || closing.Err() != nil {
		return ""
	}
	return "signal: killed"
}

// WithHelp returns a script that prints help when it is asked for that, and otherwise becomes binary.
// It needs a Guard that Wraps.
func (g *Guard) WithHelp(binary, help, spareFolder string) (string, error) {
	script := fmt.Sprintf("#!%s\n[ \"$*\" = --help ] || exec %s \"$@\"\nprintf %%s %s\n", g.shell, Quote(binary), Quote(help))
	return g.placeWrapper("helped-"+filepath.Base(binary), script, spareFolder)
}

// placeWrapper falls back on other folders, since ours may be mounted noexec.
func (g *Guard) placeWrapper(name, script, spareFolder string) (string, error) {
	place := func(dir string) (string, error) {
		path := filepath.Join(dir, name)
		if err := writeWrapper(path, script); err != nil {
			return "", err
		}
		return exec.LookPath(path)
	}
	path, firstErr := place(g.dir)
	if firstErr == nil {
		return path, nil
	}
	cache, _ := os.UserCacheDir()
	for _, parent := range []string{cache, spareFolder, "/var/tmp"} {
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

// AbortWrappers kills the wrapped binaries, and keeps any more from
// starting. It interrupts a start that envtest is waiting for.
func (g *Guard) AbortWrappers() {
	_ = os.Remove(filepath.Join(g.dir, gateName)) // Close makes up for a failure of this or the signals.
	for pid := range g.registry.running() {
		if p, err := os.FindProcess(pid); err == nil {
			_, _ = p.Signal(syscall.SIGTERM), p.Release()
		}
	}
}

// Close kills the binary if it still runs. It returns an ExitError if the binary had ended by itself.
func (w *Wrapper) Close() error {
	w.kill()
	if <-w.done; w.status == "" {
		return nil
	}
	return w.exitError()
}

// Ended reports whether the binary has run and ended, or the Wrapper is closed.
func (w *Wrapper) Ended() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

func (w *Wrapper) exitError() error {
	return ExitError{Signaled: strings.HasPrefix(w.status, "signal"), name: w.log.name, status: w.status, excerpt: Excerpt(w.log.From(w.offset))}
}
