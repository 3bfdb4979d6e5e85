package nodes

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
)

// schedulerReady is what kube-scheduler logs once its caches are filled. It opens no port, so this
// is the only sign that it is ready.
const schedulerReady = "Handlers synced"

// startScheduler launches the process, and returns at once. prepare is called before each launch.
func startScheduler(o Options, prepare func(context.Context)) (*supervisor.Component, error) {
	configFile := filepath.Join(o.Guard.Dir(), binaries.Scheduler+".yaml")
	scheduler, err := supervisor.NewComponent(supervisor.Spec{
		Program: binaries.Scheduler, Name: binaries.Scheduler, Consequence: "no pod will be scheduled",
		Binary: o.SchedulerBinary, Out: o.Out, Err: o.Err,
		Args:   func(string) []string { return flags.Scheduler(configFile, o.Server) },
		Config: o.SchedulerConfig, Client: o.Client, Guard: o.Guard, Logger: o.Logger,
	})
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(configFile, flags.SchedulerConfig(scheduler.Kubeconfig()), 0o600); err != nil {
		return nil, err
	}
	scheduler.Start(func(ctx context.Context) supervisor.Run {
		prepare(ctx)
		return supervisor.Run{AwaitReady: awaitScheduler}
	})
	return scheduler, nil
}

func awaitScheduler(ctx context.Context, p *process.Process) error {
	return p.AwaitLog(ctx, func(lines string) (bool, error) { return strings.Contains(lines, schedulerReady), nil })
}

func (s *simulator) AwaitStart(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, s.timeout, fmt.Errorf("%w after %s; %s", supervisor.ErrNotReady, s.timeout, cure.RaiseTimeout))
	defer cancel()
	return s.scheduler.AwaitStart(ctx)
}

func (s *simulator) SchedulerStatus() controllers.Status { return s.scheduler.Status() }
