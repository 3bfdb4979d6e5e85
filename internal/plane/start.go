package plane

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"time"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// startAttempts is how many times envtest tries to start the control plane.
const startAttempts = 5

const retrying = "the control plane failed to start; trying again"

// Options are what Start needs besides the caller's fields.
type Options struct {
	Config config.Config
	// Paths has the path of each binary, by name.
	Paths map[string]string
	// Version is the API server's.
	Version binaries.Version
	// Signer asks for a CA that the API server trusts, to sign client certificates with.
	Signer bool
	Guard  *process.Guard
	Audit  Audit
	Logger *logging.Logger
}

// Start runs etcd and the API server, and returns once that answers. UntilHealthy waits for the rest.
// Even if it fails, the Plane must be stopped.
func (p *Plane) Start(ctx context.Context, o Options) (s Server, err error) {
	p.fill(o)
	s.Flags = p.serverFlags().Typed()
	leaving := flags.LeaveEstablishing(p.serverFlags(), o.Version.Minor)
	s.LeavesEstablishing = len(leaving) > 0
	p.supply(p.server().Configure(), o.Audit.flags)
	p.supply(p.server().Configure(), leaving)
	if !p.cautious {
		headStart, stop := newHeadStart()
		defer stop()
		p.headStart = headStart
	}
	if err := p.prepare(o); err != nil {
		return s, err
	}
	if err := p.launch(ctx, o); err != nil {
		return s, err
	}
	s.Facts = p.facts
	if err := s.addUsers(p.server().Configure().Get("authorization-mode").Get([]string{"RBAC"}), o.Config.HasNodes(), p.user); err != nil {
		return s, err
	}
	if p.env.Config = s.Admin; len(p.env.KubeConfig) == 0 {
		p.env.KubeConfig, err = kube.EncodeConfigs(map[string]*rest.Config{"envtest": s.Admin}, "envtest")
	}
	return s, err
}

// fill sets the fields that envtest's Start would.
func (p *Plane) fill(o Options) {
	env, server, etcd, c := &p.env, p.server(), p.etcd(), o.Config
	watch(&p.filled, &server.Path, &etcd.Path)
	watch(&p.filled, &server.Out, &server.Err, &etcd.Out, &etcd.Err)
	p.watchAddresses(&p.filled)
	etcd.Path, server.Path, env.ControlPlane.KubectlPath = o.Paths[binaries.Etcd], o.Paths[binaries.APIServer], o.Paths[binaries.Kubectl]
	env.ControlPlaneStartTimeout, env.ControlPlaneStopTimeout, env.AttachControlPlaneOutput = c.StartTimeout, c.StopTimeout, c.AttachOutput
	etcd.StartTimeout, etcd.StopTimeout, server.StartTimeout, server.StopTimeout = c.StartTimeout, c.StopTimeout, c.StartTimeout, c.StopTimeout
	etcd.Out, etcd.Err = c.Output(etcd.Out, etcd.Err)
	server.Out, server.Err = c.Output(server.Out, server.Err)
}

// prepare gives the two processes their folders and flags for this run. It also arranges for each
// launch to be registered with the clean-up process.
func (p *Plane) prepare(o Options) (err error) {
	server, etcd := p.server(), p.etcd()
	etcdPart := &part{Options: o, owner: reflect.ValueOf(etcd), stop: etcd.Stop, path: &etcd.Path, out: &etcd.Out, err: &etcd.Err}
	serverPart := &part{Options: o, owner: reflect.ValueOf(server), stop: server.Stop, path: &server.Path, out: &server.Out, err: &server.Err}
	// Data in a folder of the caller's must survive, so only then is etcd given time to stop.
	etcdPart.wrap.Graceful = etcd.DataDir != "" || p.etcdFlags().Decided("data-dir", "wal-dir", "config-file")
	if o.Signer {
		if p.signer, err = newSigner(server, o.Guard.Dir()); err != nil {
			return err
		}
		serverPart.beforeLaunch = append(serverPart.beforeLaunch, p.signer.interpose)
	}
	serverPart.beforeLaunch = append(serverPart.beforeLaunch, func(l launch) {
		o.Audit.Log.Restarted()
		// A test that restarts the server expects it to be healthy afterwards.
		if p.headStart != nil && !serverPart.started.Load() {
			p.headStart.divert(l)
		}
	})
	p.watchLegacyArgs(&p.lent)
	watchFlags(&p.lent, server.Configure(), clientCAFlag)
	// envtest collects the flags' names before the signer sets this one, so the name
	// must be present already.
	server.Configure().SetRaw(clientCAFlag, server.Configure().Get(clientCAFlag))
	p.supply(etcd.Configure(), flags.Etcd(p.etcdFlags()))
	return errors.Join(
		p.addPart(etcdPart, binaries.Etcd, etcd.Configure()), p.addPart(serverPart, binaries.APIServer, server.Configure()),
		p.lendFolder(&etcd.DataDir, o.Guard, "etcd"), p.lendFolder(&server.CertDir, o.Guard, "certs"), p.trustExistingCertificate(),
	)
}

// lendFolder sets field to a new temporary folder until Stop, unless the caller gave a folder.
func (p *Plane) lendFolder(field *string, guard *process.Guard, name string) error {
	if *field != "" {
		return nil
	}
	watch(&p.lent, field)
	*field = filepath.Join(guard.Dir(), name)
	return os.Mkdir(*field, 0o700)
}

// launch starts the control plane. It makes as many attempts as envtest would, but begins none once
// twice the time-out has passed. So a process that hangs is tried twice, and not five times.
func (p *Plane) launch(ctx context.Context, o Options) error {
	// The paths and writers are replaced only for the launch. Afterwards, callers must find their
	// own writers, and the real binaries, in the fields.
	var borrowed ledger
	defer borrowed.revert()
	for _, part := range p.parts {
		watch(&borrowed, part.out, part.err)
		watch(&borrowed, part.path)
		*part.path = part.quickToHelp(ctx)
		*part.out, *part.err = part.log.Tee(*part.out), part.log.Tee(*part.err)
	}
	defer context.AfterFunc(ctx, o.Guard.AbortWrappers)()
	for attempt, began := 1, time.Now(); ; attempt++ {
		var tried ledger
		p.watchAddresses(&tried)
		p.watchLegacyArgs(&tried)
		if err := cmp.Or(p.settleAddresses(), p.checkExistingCertificate()); err != nil {
			return err
		}
		err := p.env.ControlPlane.Start()
		if err == nil && ctx.Err() == nil {
			for _, part := range p.parts {
				part.started.Store(true)
			}
			return nil
		}
		if err = p.abandonAttempt(err); ctx.Err() != nil {
			return context.Cause(ctx)
		} else if attempt == startAttempts || time.Since(began) > 2*o.Config.StartTimeout {
			return err
		}
		o.Logger.Info(retrying, "reason", err.Error())
		tried.revert()
	}
}

// abandonAttempt ends the processes of a failed attempt. It returns a better error than envtest's
// err, which calls every failure a time-out.
func (p *Plane) abandonAttempt(err error) error {
	var death error
	explained := fmt.Errorf("start the control plane: %w", err)
	for _, part := range p.parts {
		for _, l := range part.takeLaunches() {
			death = cmp.Or(death, l.close())
			// The API server is launched only once etcd is ready, so the last launch
			// is the one to judge.
			explained = fmt.Errorf("start the control plane: %w", err)
			if timeout := part.Config.StartTimeout; time.Since(l.began) >= timeout {
				explained = fmt.Errorf("%s is not ready after %s; %s%s", part.log.Name(), timeout, cure.RaiseTimeout, process.Excerpt(part.log.Text()))
			} else if l.wrapper == nil {
				explained = fmt.Errorf("%w; %s logged%s", explained, part.log.Name(), process.Excerpt(part.log.Text()))
			}
		}
	}
	return cmp.Or(death, explained)
}

// user returns a config for a new user, with the rate limits of envtest's administrator.
func (p *Plane) user(name string, groups ...string) (*rest.Config, error) {
	user, err := p.env.ControlPlane.AddUser(envtest.User{Name: name, Groups: groups}, &rest.Config{QPS: 1000, Burst: 2000})
	if err != nil {
		return nil, fmt.Errorf("provision user %q: %w", name, err)
	}
	return user.Config(), nil
}
