package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// portAttempts allows for a free port being taken before its process binds it.
const portAttempts = 3

// A plane is etcd and the API server. envtest runs them, from the caller's own
// structs, so whatever is put into those here is taken out again.
type plane struct {
	env               *envtest.Environment
	guard             *process.Guard
	signsCertificates bool

	signer *signer
	undo   []func()
}

func (p *plane) server() *envtest.APIServer { return p.env.ControlPlane.APIServer }

func (p *plane) etcd() *envtest.Etcd { return p.env.ControlPlane.Etcd }

func (p *plane) serverFlags() flags.Given {
	return flags.Given{Configured: p.server().Configure(), Legacy: p.server().Args}
}

func (p *plane) etcdFlags() flags.Given {
	return flags.Given{Configured: p.etcd().Configure(), Legacy: p.etcd().Args}
}

// supply sets flags until stop.
func (p *plane) supply(args *envtest.Arguments, values map[string]string) {
	for name, value := range values {
		p.undo = append(p.undo, flags.Keep(args, name))
		args.Set(name, value)
	}
}

// ownFolder fills in a folder of ours until stop, unless the caller gave one.
func (p *plane) ownFolder(field *string, name string) error {
	if *field != "" {
		return nil
	}
	*field = filepath.Join(p.guard.Dir(), name)
	p.undo = append(p.undo, func() { *field = "" })
	return os.Mkdir(*field, 0o700)
}

// enableAudit returns nil if the caller has configured auditing.
func (p *plane) enableAudit(record *audit.Record) (*audit.Log, error) {
	if p.serverFlags().Decided(flags.AuditFlags()...) {
		logger().Info("the API server's audit flags are set, so the controllers' actions and RBAC denials go unrecorded")
		return nil, nil
	}
	policy, log := filepath.Join(p.guard.Dir(), "audit-policy.yaml"), filepath.Join(p.guard.Dir(), "audit.jsonl")
	if err := os.WriteFile(policy, audit.Policy(), 0o600); err != nil {
		return nil, err
	}
	p.supply(p.server().Configure(), flags.Audit(policy, log))
	return audit.NewLog(log, record)
}

func (p *plane) start(ctx context.Context, paths map[string]string) error {
	server, etcd := p.server(), p.etcd()
	ownData := etcd.DataDir == "" && !p.etcdFlags().Decided("data-dir", "wal-dir", "config-file")
	if err := errors.Join(p.ownFolder(&etcd.DataDir, "etcd"), p.ownFolder(&server.CertDir, "certs"), p.trustExistingCertificate()); err != nil {
		return err
	}
	p.supply(etcd.Configure(), flags.Etcd(p.etcdFlags()))
	p.undo = append(p.undo, flags.Keep(server.Configure(), "client-ca-file"))
	if p.signsCertificates {
		restore, err := p.addSigner()
		if err != nil {
			return err
		}
		defer restore()
	}
	p.env.ControlPlane.KubectlPath = paths[binaries.Kubectl]
	etcd.StartTimeout, etcd.StopTimeout = p.env.ControlPlaneStartTimeout, p.env.ControlPlaneStopTimeout
	server.StartTimeout, server.StopTimeout = etcd.StartTimeout, etcd.StopTimeout

	// Callers read these fields back, and must not find the wrappers or the logs there.
	etcdOut, etcdErr := attached(p.env, etcd.Out, etcd.Err)
	serverOut, serverErr := attached(p.env, server.Out, server.Err)
	defer func() {
		etcd.Path, etcd.Out, etcd.Err = paths[binaries.Etcd], etcdOut, etcdErr
		server.Path, server.Out, server.Err = paths[binaries.APIServer], serverOut, serverErr
	}()
	etcdRun, err := p.wrap(binaries.Etcd, paths, process.WrapOptions{Graceful: !ownData})
	if err != nil {
		return err
	}
	serverRun, err := p.wrap(binaries.APIServer, paths, process.WrapOptions{Env: serverEnv()})
	if err != nil {
		return err
	}
	warnUnguarded(cmp.Or(etcdRun.Unguarded, serverRun.Unguarded))
	etcd.Path, etcd.Out, etcd.Err = etcdRun.Path, etcdRun.Log.Tee(etcdOut), etcdRun.Log.Tee(etcdErr)
	server.Path, server.Out, server.Err = serverRun.Path, serverRun.Log.Tee(serverOut), serverRun.Log.Tee(serverErr)

	defer context.AfterFunc(ctx, p.guard.AbortWrappers)()
	for attempt := 1; ; attempt++ {
		rewind := p.checkpoint()
		if err = p.settleAddress(); err != nil {
			return err
		}
		if err = p.checkExistingCertificate(); err != nil {
			return err
		}
		if err = p.env.ControlPlane.Start(); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err == nil {
			return nil
		}
		err = p.explainFailure(err, etcdRun, serverRun)
		if attempt == portAttempts || !strings.Contains(err.Error(), "address already in use") {
			return err
		}
		rewind()
	}
}

func (p *plane) wrap(name string, paths map[string]string, options process.WrapOptions) (*process.Wrapper, error) {
	log, err := p.guard.NewLog(name)
	if err != nil {
		return nil, err
	}
	binary, err := exec.LookPath(paths[name])
	if err != nil {
		return nil, err
	}
	return p.guard.Wrap(binary, log, options), nil
}

// serverEnv trades memory for time: at Go's default, collecting its own garbage
// takes about a tenth of the API server's start.
func serverEnv() []string {
	if os.Getenv("GOGC") != "" {
		return nil
	}
	return []string{"GOGC=200"}
}

// checkpoint returns a function that takes back what one attempt to start fills in.
func (p *plane) checkpoint() func() {
	server, etcd := p.server(), p.etcd()
	address, port, url := server.ListenAddr, server.SecurePort, etcd.URL
	serverArgs, etcdArgs := server.Args, etcd.Args
	// envtest moves the deprecated Args into Configure, rendered for this run.
	keepServer, keepEtcd := p.serverFlags().KeepLegacy(), p.etcdFlags().KeepLegacy()
	restoreArgs := func() {
		keepServer()
		keepEtcd()
		server.Args, etcd.Args = serverArgs, etcdArgs
	}
	p.undo = append(p.undo, restoreArgs)
	return func() {
		restoreArgs()
		server.ListenAddr, server.SecurePort, etcd.URL = address, port, url
	}
}

// explainFailure replaces envtest's error, which calls every failure a time-out.
func (p *plane) explainFailure(err error, runs ...*process.Wrapper) error {
	for _, run := range runs {
		if exit := run.TakeExitError(); exit != nil {
			return exit
		}
	}
	for _, run := range runs {
		name, excerpt := run.Log.Name(), process.Excerpt(run.Log.Text())
		switch message := err.Error(); {
		case !strings.Contains(message, "process "+filepath.Base(run.Path)+" to start"):
		case strings.Contains(message, "stopped unexpectedly"):
			return fmt.Errorf("%s exited%s", name, excerpt)
		default:
			return fmt.Errorf("%s is not ready after %s; raise ControlPlaneStartTimeout or KUBEBUILDER_CONTROLPLANE_START_TIMEOUT on a slow machine%s",
				name, p.env.ControlPlaneStartTimeout, excerpt)
		}
	}
	return fmt.Errorf("start the control plane: %w", err)
}

func (p *plane) stop() error {
	var errs []error
	for _, stop := range []func() error{p.server().Stop, p.etcd().Stop} {
		// envtest may signal a process in the moment between its exit and hearing of that.
		if err := stop(); !errors.Is(err, os.ErrProcessDone) {
			errs = append(errs, err)
		}
	}
	for _, undo := range slices.Backward(p.undo) {
		undo()
	}
	return errors.Join(errs...)
}

// user returns a config for a new user, with the rate limits of envtest's administrator.
func (p *plane) user(name string, groups ...string) (*rest.Config, error) {
	user, err := p.env.ControlPlane.AddUser(envtest.User{Name: name, Groups: groups}, &rest.Config{QPS: 1000, Burst: 2000})
	if err != nil {
		return nil, fmt.Errorf("provision user %q: %w", name, err)
	}
	return user.Config(), nil
}

// collectorGroups are those of a real cluster, where RBAC grants the collector its role.
func (p *plane) collectorGroups() []string {
	groups := kube.ServiceAccountGroups("kube-system")
	modes := strings.Join(p.serverFlags().Configured.Get("authorization-mode").Get([]string{"RBAC"}), ",")
	if !strings.Contains(modes, "RBAC") {
		groups = append(groups, kube.AdminGroup)
	}
	return groups
}

func (p *plane) facts() flags.ServerFacts {
	user := p.serverFlags()
	facts := flags.ServerFacts{
		FeatureGates:      user.Values("feature-gates"),
		EmulatedVersion:   user.Values("emulated-version"),
		ServiceAccountKey: cmp.Or(user.Value("service-account-signing-key-file"), filepath.Join(p.server().CertDir, "sa-signer.key")),
	}
	if p.signer != nil {
		facts.SigningCert, facts.SigningKey = p.signer.certFile, p.signer.keyFile
	}
	return facts
}
