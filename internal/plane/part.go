package plane

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// hookFlag is the name of the flag that a part poses as. It sorts before every real flag.
const hookFlag = ""

// healthPoll replaces envtest's interval of 100 ms, which delays each start by 50 ms on average.
const healthPoll = 15 * time.Millisecond

// exitPatience bounds the wait for a killed process, whose children may keep its output open.
const exitPatience = 5 * time.Second

var errUnknownEnvtest = errors.New("this version of controller-runtime launches its processes in a way that kcmenv does not know; update kcmenv")

// A part is etcd or the API server, across all its launches. A test may stop and start
// one through envtest's own methods, and each launch must run under a wrapper script.
//
// envtest has no hook for that, and the Path field must go on naming the real binary. But envtest
// asks every flag for its value just before a launch. So a part poses as a flag that is never
// passed. When it is asked, it puts the wrapper's path into envtest's state for that launch.
type part struct {
	Options
	// owner is the *envtest.Etcd or *envtest.APIServer, and the next four belong to it.
	owner    reflect.Value
	stop     func() error
	path     *string
	out, err *io.Writer

	log          *process.Log
	wrap         process.WrapOptions
	beforeLaunch []func(launch)
	// started is set once Start has succeeded. Until then, Start reports a death, and it is not logged.
	started atomic.Bool

	mu       sync.Mutex
	seen     reflect.Value
	launches []launch
}

type launch struct {
	state reflect.Value
	began time.Time
	// Unless the launch is unguarded, it has a wrapper, or on Windows a wait to enlist it.
	wrapper     *process.Wrapper
	stopWaiting func()
	// duplicate is set if an earlier launch was still running, so that this one was bound to exit.
	duplicate bool
}

func (p *Plane) addPart(part *part, name string, args *envtest.Arguments) (err error) {
	if part.log, err = part.Guard.Log(name); err != nil {
		return err
	}
	part.wrap.SpareFolder = part.Config.Getenv("GOTMPDIR")
	part.wrap.Died = func(death error) {
		if part.started.Load() {
			part.Logger.Error(death, name+" has died")
		}
	}
	part.seen = part.state()
	p.parts = append(p.parts, part)
	watchFlags(&p.lent, args, hookFlag)
	args.SetRaw(hookFlag, part)
	return nil
}

// quickToHelp returns a path that runs the binary, but has its answer ready for the --help
// that envtest asks for before each launch. Failing that, it returns the binary's own.
func (p *part) quickToHelp(ctx context.Context) string {
	if !p.Guard.Wraps() {
		return *p.path
	}
	if help := binaries.Help(ctx, p.log.Name(), *p.path); help != "" {
		if script, err := p.Guard.WithHelp(*p.path, help, p.wrap.SpareFolder); err == nil {
			return script
		}
	}
	return *p.path
}

// state returns a pointer to envtest's unexported state of the latest launch, or the
// zero Value. TestDriftInLaunches checks this against each controller-runtime.
func (p *part) state() reflect.Value {
	field := p.owner.Elem().FieldByName("processState")
	if field.Kind() != reflect.Pointer || field.Elem().Kind() != reflect.Struct {
		return reflect.Value{}
	}
	return reflect.NewAt(field.Type().Elem(), field.UnsafePointer())
}

// field returns a field of the launch's state, or the zero Value.
func (l launch) field(name string) reflect.Value {
	if !l.state.IsValid() {
		return reflect.Value{}
	}
	return l.state.Elem().FieldByName(name)
}

// hurry has envtest ask more often whether the process is healthy.
func (l launch) hurry() {
	if check := l.field("HealthCheck"); check.Kind() == reflect.Struct {
		if interval := check.FieldByName("PollInterval"); interval.CanSet() && interval.CanInt() {
			interval.SetInt(int64(healthPoll))
		}
	}
}

// isReady is true from when the process first answers until envtest has stopped it.
func (l launch) isReady() bool {
	ready := l.field("ready")
	return ready.Kind() != reflect.Bool || ready.Bool()
}

func (l launch) runs() bool { return l.isReady() && !l.hasEnded() }

func (l launch) hasEnded() bool {
	if l.wrapper != nil {
		return l.wrapper.Ended()
	}
	if !l.state.IsValid() {
		return false
	}
	state, canTell := l.state.Interface().(interface{ Exited() (bool, error) })
	if !canTell {
		return false
	}
	exited, _ := state.Exited() // The error only says how.
	return exited
}

func (p *part) runs() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.ContainsFunc(p.launches, launch.runs)
}

// Append implements envtest.Arg.
func (p *part) Append(...string) envtest.Arg { return p }

// Get implements envtest.Arg. It does nothing when a test only lists the flags.
func (p *part) Get([]string) []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	next := launch{state: p.state(), began: time.Now(), duplicate: slices.ContainsFunc(p.launches, launch.runs)}
	if next.state.IsValid() && next.state.Equal(p.seen) {
		return nil
	}
	p.seen = next.state
	for _, prepare := range p.beforeLaunch {
		prepare(next)
	}
	next.hurry()
	var err error
	if p.Guard.Wraps() {
		next.wrapper, err = p.interpose(next)
	} else {
		next.stopWaiting, err = p.enlist(next)
	}
	if err != nil {
		p.Logger.Warn(err, process.UnguardedWarning)
	}
	p.launches = append(p.launches, next)
	return nil
}

func (p *part) interpose(l launch) (*process.Wrapper, error) {
	path := l.field("Path")
	if path.Kind() != reflect.String || !path.CanSet() {
		return nil, errUnknownEnvtest
	}
	binary, err := exec.LookPath(path.String())
	if err != nil {
		return nil, nil //nolint:nilerr // envtest is about to fail for the same reason.
	}
	options := p.wrap
	options.LogOut, options.LogErr = *p.out == nil, *p.err == nil
	if l.duplicate {
		options.Died = nil
	}
	wrapper, err := p.Guard.Wrap(binary, p.log, options)
	if err == nil {
		path.SetString(wrapper.Path)
	}
	return wrapper, err
}

// takeLaunches returns the launches so far, which the caller must close.
func (p *part) takeLaunches() (taken []launch) {
	p.mu.Lock()
	defer p.mu.Unlock()
	taken, p.launches = p.launches, nil
	return taken
}

// close kills the process if it still runs. It returns an error if the process had died by itself.
func (l launch) close() error {
	if l.stopWaiting != nil {
		l.stopWaiting()
	}
	if l.wrapper == nil {
		l.killUnwrapped()
		return nil
	}
	return l.wrapper.Close()
}

// killUnwrapped ends a process that has no wrapper. On Windows envtest does not,
// because controller-runtime before v0.25 sends a SIGTERM, which does not exist there.
func (l launch) killUnwrapped() {
	field := l.field("Cmd")
	if !field.IsValid() {
		return
	}
	cmd, _ := field.Interface().(*exec.Cmd)
	if cmd == nil || cmd.Process == nil || cmd.Process.Kill() != nil {
		return
	}
	// Windows cannot remove the folders of a process that is still exiting.
	_ = wait.PollUntilContextTimeout(context.Background(), healthPoll, exitPatience, true, func(context.Context) (bool, error) {
		return l.hasEnded(), nil
	})
}

// finish stops the process, and returns an error for each launch that had died. A launch that
// never became ready is left out, because the test's own call to Start has reported that.
func (p *part) finish() error {
	launches := p.takeLaunches()
	wasReady := make([]bool, len(launches))
	for i, l := range launches {
		wasReady[i] = l.isReady() && !l.duplicate
	}
	var errs []error
	// envtest may signal a process that has just exited. Where it cannot signal at all, close kills the process.
	if err := p.stop(); !errors.Is(err, os.ErrProcessDone) && !errors.Is(err, syscall.ESRCH) && !errors.Is(err, errors.ErrUnsupported) {
		errs = append(errs, err)
	}
	for i, l := range launches {
		if death := l.close(); wasReady[i] {
			errs = append(errs, death)
		}
	}
	return errors.Join(errs...)
}
