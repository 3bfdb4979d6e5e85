package plane

import (
	"context"
	"os/exec"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// spawnPoll is how often to look whether envtest has started a process.
const spawnPoll = time.Millisecond

// enlist gives a launch's process to the Guard as soon as envtest has started it. That is for
// Windows, where no script can wrap it. The returned function ends the wait for that.
func (p *part) enlist(l launch) (stop func(), _ error) {
	if err := p.Guard.Unguarded(); err != nil {
		return nil, err
	}
	field := l.field("Cmd")
	if !field.IsValid() {
		return nil, errUnknownEnvtest
	}
	cmd, known := field.Addr().Interface().(**exec.Cmd)
	if !known {
		return nil, errUnknownEnvtest
	}
	ctx, stop := context.WithTimeout(context.Background(), p.Config.StartTimeout)
	go func() {
		for peekPID(cmd) == 0 {
			if !kube.Sleep(ctx, spawnPoll) {
				return
			}
		}
		if err := p.Guard.Enlist(peekPID(cmd)); err != nil {
			p.Logger.Warn(err, process.UnguardedWarning)
		}
	}()
	return stop, nil
}

// peekPID returns the id of the process, or 0 if it has not started. envtest offers no way to
// synchronise with its launch, but each of these words is written only once.
//
//go:norace
func peekPID(cmd **exec.Cmd) int {
	if *cmd == nil || (*cmd).Process == nil {
		return 0
	}
	return (*cmd).Process.Pid
}
