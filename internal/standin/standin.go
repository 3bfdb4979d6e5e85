// Package standin adds the controllers to test suites that start their own envtest.
//
// A stand-in is the kcmenv program, run in place of etcd or kube-apiserver. It runs the
// real binary, and the API server's stand-in also runs the controllers. The launcher is the
// process that starts the stand-ins, usually a test binary that uses envtest.
//
// A [Session] is the other side, in "kcmenv inject". It sets up the stand-ins for one
// command, and collects what they report.
package standin

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

const (
	// startPatience is a stand-in's start time-out. It is long because the launcher has a
	// time-out of its own. Also, the launcher's tests may already be running, and causing
	// restarts of the garbage collector, while the controllers are still starting.
	startPatience = 10 * time.Minute
	etcdPatience  = 5 * time.Second
)

// A run is one launch of a stand-in.
type run struct {
	binaries.StandIn
	args   []string
	given  flags.Given
	config config.Config
	link   *link
}

// Run acts as a stand-in until ctx ends or the launcher exits. It shows any error to the user
// itself, and returns it only so that the caller can set the exit status. If the arguments start no
// server, as with --version, Run replaces this process with the real binary.
func Run(ctx context.Context, s binaries.StandIn, args []string, defaultIndexURL string) error {
	r := run{StandIn: s, args: args, given: flags.FromCommandLine(args)}
	launcher := launcherID()
	settings, err := readSettings(s.Dir)
	r.link = dial(settings.Socket, launcher)
	defer r.link.close()
	if err == nil {
		fields := settings.fields(defaultIndexURL)
		fields.Logger = logging.Lines(r.link, false)
		r.config, err = config.Read(fields)
	}
	if err == nil {
		err = r.serve(ctx, launcher)
	}
	// If a process died, report only that. The other errors just say that the start was
	// interrupted.
	if death := (process.ExitError{}); errors.As(err, &death) {
		err = death
	}
	if err != nil {
		fmt.Fprintf(r.link, "kcmenv: %v\n", err)
		r.link.send(message{Failed: true})
	}
	return err
}

func (r run) probed() bool { return r.given.Asks("help", "h") }

func (r run) serve(ctx context.Context, launcher int) error {
	ctx, stop := r.lifetime(ctx, launcher)
	defer stop()
	if r.Name == binaries.APIServer {
		r.link.send(message{Launched: true})
	}
	binary, err := r.locate(ctx)
	// envtest runs the API server with --help before each start, with no time limit, so
	// that is the time to download binaries.
	if err == nil && r.probed() && r.Name == binaries.APIServer {
		err = cluster.Prepare(ctx, r.config, binary)
	}
	switch {
	case ctx.Err() != nil:
		return nil
	case err != nil:
		return err
	case r.Name == binaries.APIServer && slices.Equal(r.args, []string{"--help"}) && printHelp(ctx, binary):
		return nil
	case r.probed() || r.given.Asks("version") || r.Name == binaries.Kubectl:
		return syscall.Exec(binary, append([]string{binary}, r.args...), os.Environ())
	case r.Name == binaries.Etcd:
		defer r.removeAbandoned(ctx, "data-dir")
		return r.serveEtcd(ctx, binary)
	default:
		defer r.removeAbandoned(ctx, "cert-dir")
		return r.serveAPI(ctx, binary)
	}
}

// printHelp prints the API server's --help text from the cache, which saves running the
// binary each time. It reports false if the text is not available that way.
func printHelp(ctx context.Context, server string) bool {
	help := binaries.Help(ctx, binaries.APIServer, server)
	fmt.Print(help)
	return help != ""
}

func (r run) locate(ctx context.Context) (string, error) {
	fetcher, err := binaries.NewFetcher(r.config.Getenv, r.config.DefaultIndexURL)
	if err != nil {
		return "", err
	}
	fetcher.Status = binaries.PlainStatus{Out: r.link}
	request := r.config.Binaries
	if request.NoManager, err = controllers.Preselect(r.config.HasNodes(), r.config.Lists...); err != nil {
		return "", err
	}
	path, set, err := fetcher.Locate(ctx, request, r.StandIn)
	// The suite may have set BinaryAssetsDirectory, which a stand-in cannot see. So tell
	// the user which version the suite gets.
	if err == nil && set.Dir != "" && !request.Download && r.Name == binaries.APIServer {
		fetcher.Status.Say(fmt.Sprintf("KUBEBUILDER_ASSETS is not set, so the suite gets Kubernetes %s from the store; --k8s-version chooses another", set.Version))
	}
	return path, err
}

func (r run) serveAPI(ctx context.Context, binary string) error {
	if r.given.Decided(flags.AuditFlags()...) {
		r.link.report("audit", report.Report{{Topic: report.Unknown, Text: plane.Unrecorded}})
	}
	return cluster.Inject(ctx, r.config, binary, r.args, r.attend)
}

func (r run) serveEtcd(ctx context.Context, binary string) (err error) {
	guard, err := process.NewGuard("", "kcmenv-")
	if err != nil {
		return fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	defer func() { err = errors.Join(err, guard.Close()) }()
	log, err := guard.Log(binaries.Etcd)
	if err != nil {
		return err
	}
	args := r.args
	// Shorten etcd's election timing, except in two cases. etcd refuses a flag whose environment
	// variable is also set, and a cluster of several members needs the default timing.
	if r.config.Getenv("ETCD_HEARTBEAT_INTERVAL")+r.config.Getenv("ETCD_ELECTION_TIMEOUT") == "" && !strings.Contains(r.given.Value("initial-cluster"), ",") {
		args = flags.Append(args, flags.Etcd(r.given))
	}
	running, err := guard.Start(process.Command{Path: binary, Args: args, Log: log, Out: os.Stdout, Err: os.Stderr})
	if err != nil {
		return err
	}
	needed, release := context.WithCancel(context.WithoutCancel(ctx))
	defer release()
	defer context.AfterFunc(ctx, func() {
		awaitLastLooks(r.given.Value("listen-client-urls"))
		release()
	})()
	return running.WaitOrTerminate(needed, etcdPatience)
}
