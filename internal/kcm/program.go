package kcm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/supervisor"
)

// A program is one of the two kube-controller-manager processes, across all its restarts.
type program struct {
	Options
	*supervisor.Supervisor
	selection controllers.Selection
	command   process.Command
}

// newProgram prepares a process that acts as config's user.
func newProgram(o Options, name string, selection controllers.Selection, config *rest.Config) (*program, error) {
	path := filepath.Join(o.Guard.Dir(), name+".kubeconfig")
	if err := kube.WriteConfig(path, config); err != nil {
		return nil, err
	}
	log, err := o.Guard.Log(name)
	secondary := selection.Has(controllers.GarbageCollector) && len(selection.Names()) < len(o.Controllers.Names())
	args := flags.Manager{Controllers: selection, Server: o.Server, Kubeconfig: path, Dir: o.Guard.Dir(), Secondary: secondary, Nodes: o.Nodes}.Args(o.Args)
	// The binary's path and the caller's flags may be relative. Capture the working directory now,
	// because a test may change it before the process restarts.
	dir, _ := os.Getwd()
	command := process.Command{Path: o.Binary, Args: args, Dir: dir, Log: log, Out: o.Out, Err: o.Err}
	return &program{Options: o, Supervisor: supervisor.New(), selection: selection, command: command}, err
}

// runOthers runs the process of all controllers but the garbage collector once, until ctx ends.
func (p *program) runOthers(ctx context.Context) error {
	p.Client.AwaitHealth(ctx)
	return p.Guard.RunWith(ctx, p.command, func(ctx context.Context, running *process.Process) error {
		err := awaitControllers(ctx, running, p.selection)
		if err == nil {
			p.SetReady(ctx)
		}
		return err
	})
}

// awaitStart is like AwaitReady, but adds the end of the process's log to a time-out error.
func (p *program) awaitStart(ctx context.Context) error {
	err := p.AwaitReady(ctx)
	if errors.Is(err, errNotReady) {
		return fmt.Errorf("kube-controller-manager is %w%s", err, process.Excerpt(p.command.Log.Text()))
	}
	return err
}
