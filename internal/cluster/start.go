package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/runtime"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/report"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// Start starts the parts of a cluster that cfg.Mode calls for. If it fails, nothing is left running.
func Start(ctx context.Context, cfg config.Config, p *plane.Plane) (*Cluster, error) {
	s := newStart(cfg)
	own := &ownStart{localStart: localStart{start: s}, plane: p}
	existing := &existingStart{start: s, plane: p}
	steps := map[config.Mode][]step{
		config.Own: {
			readManifests(p), own.findBinaries, s.makeGuard, own.startPlane,
			own.untilHealthy(own.connect, own.awaitPaths, own.startParts, s.installCRDs(p), own.warmCRDs),
			s.installWebhooks(p), own.startControllers, own.offer,
		},
		config.Existing: {
			readManifests(p), s.makeGuard, existing.connect, existing.awaitServer, existing.chooseBackend, existing.checkSettings,
			s.installCRDs(p), s.installWebhooks(p), existing.takeBaseline,
		},
		config.Alone:   {s.makeGuard, existing.connect, existing.chooseBackend, existing.startControllersBeside},
		config.Visited: {s.makeGuard, existing.connect, existing.chooseBackend},
	}
	if err := take(ctx, steps[cfg.Mode]...); err != nil {
		return nil, errors.Join(err, s.abandon())
	}
	return s.cluster(), nil
}

type step func(context.Context) error

// take runs the steps in order, until one fails or ctx ends.
func take(ctx context.Context, steps ...step) error {
	for _, step := range steps {
		err := step(ctx)
		if ctx.Err() != nil && !errors.Is(err, ctx.Err()) {
			return errors.Join(ctx.Err(), err)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// A start is a cluster that is being put together. Its steps fill in the fields.
type start struct {
	config   config.Config
	logger   *logging.Logger
	cleanups stack

	guard   *process.Guard
	server  plane.Server
	client  *kube.Client
	scheme  *runtime.Scheme
	backend backend.Backend

	log     *audit.Log
	record  *deletions.Record
	denials *rbac.Denials

	namespaces *scope.Namespaces
	operator   *operator.Operator
	hooks      caller.Hooks
}

func newStart(cfg config.Config) *start {
	return &start{config: cfg, logger: cmp.Or(cfg.Logger, logging.New())}
}

// cluster returns what the steps have put together, which takes over their clean-ups.
func (s *start) cluster() *Cluster {
	chosen, features := s.backend, s.backend.Features()
	explainer := explain.Cluster{
		Client: s.client, Record: s.record, Denials: s.denials, Operator: s.operator,
		Collector: s.server.CollectorUser, Manager: s.server.ManagerUser,
		Status:    chosen.Status,
		PodsFirst: func() bool { return chosen.Features().PodsFirst },
		Foreign:   features.Foreign, Fast: features.FastNamespaceDeletion, Nodes: features.Nodes > 0,
	}
	return &Cluster{
		Backend: chosen, config: s.config, logger: s.logger, admin: s.server.Admin, client: s.client, scheme: s.scheme,
		reports:  &report.Builder{Cluster: explainer, Log: s.log, Guard: s.guard, Logger: s.logger, Namespaces: s.namespaces, Hooks: &s.hooks},
		cleanups: s.cleanups,
	}
}

// abandon undoes the steps of a start that has failed. Only the processes' logs can be exported then.
func (s *start) abandon() error {
	if s.guard != nil {
		exportArtifacts(s.config, s.guard, s.logger, func(dir string) error { return writeFiles(dir, processLogs(s.guard)) })
	}
	return s.cleanups.unwind()
}

func readManifests(p *plane.Plane) step {
	return func(context.Context) error { return p.ReadManifests() }
}

func (s *start) makeGuard(context.Context) error {
	guard, err := process.NewGuard("", "kcmenv-")
	if err != nil {
		return fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	s.guard = guard
	s.cleanups.push(guard.Close)
	return nil
}

// makeClient makes the client for kcmenv's own requests.
func (s *start) makeClient() error {
	client, err := kube.NewClient(s.server.Own)
	if err != nil {
		return err
	}
	s.client = client
	s.cleanups.pushInfallible(client.Close)
	return nil
}

func (s *start) awaitDefaultNamespace(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.StartTimeout)
	defer cancel()
	return s.client.AwaitDefaultNamespace(ctx)
}

// observe sets up the deletion log, the denials and the watch on the operator. Other observers must have subscribed already.
func (s *start) observe(log *audit.Log, find deletions.OwnerFinder) {
	s.log = log
	s.record = deletions.NewRecord(log, s.logger)
	s.denials = rbac.NewDenials(log)
	// The backend is chosen later.
	s.namespaces = scope.NewNamespaces(func() []string { return s.backend.ClaimedByOthers(context.Background()) })
	s.operator = operator.New(log, s.denials, s.namespaces)
	s.server.Admin = observed(s.server.Admin, s.record, s.operator, &s.hooks)
	s.cleanups.pushInfallible(s.record.Follow(find))
}

func (s *start) installCRDs(p *plane.Plane) step {
	return func(ctx context.Context) error {
		p.SetConfig(s.server.Admin)
		err := p.InstallCRDs(ctx, s.guard)
		s.scheme = p.Fields().Scheme
		return errors.Join(err, s.noteWebhooks(ctx, p))
	}
}

func (s *start) installWebhooks(p *plane.Plane) step {
	return func(ctx context.Context) error {
		err := p.InstallWebhooks(ctx)
		return errors.Join(err, s.noteWebhooks(ctx, p))
	}
}

// noteWebhooks tells the backend of them. Even a step that has failed or been cancelled may have installed some.
func (s *start) noteWebhooks(ctx context.Context, p *plane.Plane) error {
	return s.backend.Install(context.WithoutCancel(ctx), p.Webhooks())
}
