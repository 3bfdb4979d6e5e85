package nodes

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
)

// schedulerReady is what kube-scheduler logs once its caches are filled. It opens no port, so this
// is the only sign that it is ready.
const schedulerReady = "Handlers synced"

// SchedulerOptions are what StartScheduler needs.
type SchedulerOptions struct {
	Binary string
	Server flags.ServerFacts
	// Client makes this package's own requests, and the process acts as Config's user.
	Client   *kube.Client
	Config   *rest.Config
	Out, Err io.Writer
	Guard    *process.Guard
	Logger   *logging.Logger
}

// A Scheduler is the kube-scheduler process, across all its restarts.
type Scheduler struct {
	options    SchedulerOptions
	command    process.Command
	supervisor *supervisor.Supervisor
	stop       context.CancelFunc
	running    sync.WaitGroup
	// started is set once AwaitStart has succeeded. Until then, the process's death is AwaitStart's
	// error, and is not logged.
	started atomic.Bool
}

// StartScheduler launches the process, and returns at once.
func StartScheduler(o SchedulerOptions) (*Scheduler, error) {
	kubeconfig := filepath.Join(o.Guard.Dir(), binaries.Scheduler+".kubeconfig")
	if err := kube.WriteConfig(kubeconfig, o.Config); err != nil {
		return nil, err
	}
	log, err := o.Guard.Log(binaries.Scheduler)
	if err != nil {
		return nil, err
	}
	// The binary's path may be relative. Capture the working directory now, because a test may
	// change it before the process restarts.
	dir, _ := os.Getwd()
	lifetime, stop := context.WithCancel(context.Background())
	s := &Scheduler{options: o, supervisor: supervisor.New(), stop: stop}
	s.command = process.Command{Path: o.Binary, Args: flags.Scheduler(kubeconfig, o.Server), Dir: dir, Log: log, Out: o.Out, Err: o.Err}
	s.running.Add(2)
	go func() {
		defer s.running.Done()
		retrying := func(exit error) {
			o.Logger.Info("kube-scheduler failed to start; trying again", "reason", exit.Error())
		}
		if death := s.supervisor.Supervise(lifetime, s.run, retrying); death != nil && s.started.Load() {
			o.Logger.Error(death, "kube-scheduler has died; no pod will be scheduled")
		}
	}()
	go func() {
		defer s.running.Done()
		s.restartAfterOutages(lifetime)
	}()
	return s, nil
}

// restartAfterOutages restarts the scheduler when the API server goes down. It would otherwise back
// off for up to a minute after the server is back.
func (s *Scheduler) restartAfterOutages(lifetime context.Context) {
	nodes := s.options.Client.Metadata.Resource(kube.Core(nodeKind, false).GroupVersionResource)
	kube.Follow(lifetime, nodes, func(*metav1.PartialObjectMetadata, bool) {}, func(err error) {
		if kube.Unreachable(err) {
			s.supervisor.Restart()
		}
	})
}

func (s *Scheduler) run(ctx context.Context) error {
	s.options.Client.AwaitHealth(ctx)
	return s.options.Guard.RunWith(ctx, s.command, func(ctx context.Context, p *process.Process) error {
		err := p.AwaitLog(ctx, func(lines string) (bool, error) { return strings.Contains(lines, schedulerReady), nil })
		if err == nil {
			s.supervisor.SetReady(ctx)
		}
		return err
	})
}

// AwaitStart returns once the scheduler works.
func (s *Scheduler) AwaitStart(ctx context.Context, timeout time.Duration) error {
	patient, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	err := s.supervisor.AwaitReady(patient)
	if err != nil && ctx.Err() == nil && patient.Err() != nil {
		return fmt.Errorf("kube-scheduler is not ready after %s; %s%s", timeout, cure.RaiseTimeout, process.Excerpt(s.command.Log.Text()))
	}
	s.started.Store(err == nil)
	return err
}

// Status tells what the scheduler is doing.
func (s *Scheduler) Status() controllers.Status { return s.supervisor.Status() }

// Stop ends the process. It returns an error if the process died after AwaitStart succeeded.
func (s *Scheduler) Stop() error {
	s.stop()
	if s.running.Wait(); !s.started.Load() {
		return nil
	}
	return s.supervisor.Death()
}
