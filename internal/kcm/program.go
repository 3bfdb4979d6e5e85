package kcm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// A program is one of the two kube-controller-manager processes, over all its runs.
type program struct {
	Options
	*supervisor
	selection controllers.Selection
	command   process.Command
}

// newProgram prepares a process that acts as config's user.
func newProgram(o Options, name string, selection controllers.Selection, config *rest.Config) (*program, error) {
	kubeconfig, err := kube.EncodeConfigs(map[string]*rest.Config{name: config}, name)
	if err != nil {
		return nil, err
	}
	path := filepath.Join(o.Guard.Dir(), name+".kubeconfig")
	if err := os.WriteFile(path, kubeconfig, 0o600); err != nil {
		return nil, err
	}
	log, err := o.Guard.Log(name)
	secondary := selection.Has(controllers.GarbageCollector) && len(selection.Names()) < len(o.Controllers.Names())
	args := flags.Manager{Controllers: selection, Server: o.Server, Kubeconfig: path, Dir: o.Guard.Dir(), Secondary: secondary}.Args(o.Args)
	// A process may restart after a test has changed the folder that the binary's
	// path and the caller's flags are relative to.
	dir, _ := os.Getwd()
	command := process.Command{Path: o.Binary, Args: args, Dir: dir, Log: log, Out: o.Out, Err: o.Err}
	return &program{Options: o, supervisor: newSupervisor(), selection: selection, command: command}, err
}

// awaitServer waits out an outage, because kube-controller-manager gives up after ten seconds.
func (p *program) awaitServer(ctx context.Context) {
	_ = kube.Poll(ctx, func() (bool, error) { return p.Client.Healthy(ctx), nil }) // The caller looks at ctx.
}

// runProcess runs the process, and the tasks beside it, until ctx ends or any of them fails.
func (p *program) runProcess(ctx context.Context, tasks ...func(context.Context, *process.Process) error) error {
	if ctx.Err() != nil {
		return nil //nolint:nilerr // An interruption is no failure.
	}
	running, err := p.Guard.Start(p.command)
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

// runOthers runs one process of the controllers other than the garbage collector.
func (p *program) runOthers(ctx context.Context) error {
	p.awaitServer(ctx)
	return p.runProcess(ctx, func(ctx context.Context, running *process.Process) error {
		err := awaitControllers(ctx, running, p.selection)
		if err == nil {
			p.setReady(ctx)
		}
		return err
	})
}

// awaitStart is awaitReady with the end of the log in a time-out's error.
func (p *program) awaitStart(ctx context.Context) error {
	err := p.awaitReady(ctx)
	if errors.Is(err, errNotReady) {
		return fmt.Errorf("kube-controller-manager is %w%s", err, process.Excerpt(p.command.Log.Text()))
	}
	return err
}
