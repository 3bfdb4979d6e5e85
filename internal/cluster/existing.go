package cluster

import (
	"context"
	"errors"
	"fmt"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/plane"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

var errNotFollowed = errors.New("this is an existing cluster, whose audit log kcmenv does not have")

// An existingStart has the steps for an API server that is already running.
type existingStart struct {
	*start
	plane *plane.Plane
	// host describes the kcmenv that runs the cluster, if one does.
	host attach.Description
}

func (s *existingStart) connect(context.Context) error {
	server, err := s.plane.Attach(s.config.KubeContext)
	if err != nil {
		return err
	}
	s.server = server
	s.cleanups.push(s.plane.Uninstall)
	return s.makeClient()
}

func (s *existingStart) awaitServer(ctx context.Context) error {
	if err := s.awaitDefaultNamespace(ctx); err != nil {
		return fmt.Errorf("reach the existing cluster at %s: %w; start it, or unset UseExistingCluster and USE_EXISTING_CLUSTER", s.server.Admin.Host, err)
	}
	return nil
}

// chooseBackend attaches to the kcmenv process that runs the cluster. Without one, the cluster is foreign.
func (s *existingStart) chooseBackend(ctx context.Context) error {
	finding, cancel := context.WithTimeout(ctx, s.config.StartTimeout)
	defer cancel()
	guest, err := attach.Find(finding, s.server.Admin, s.client, s.logger)
	if err != nil {
		// A suite would leave its webhooks and grants behind. A question from the shell can do without the host.
		if s.config.Mode != config.Visited {
			return err
		}
		s.logger.Warn(err, attach.TreatedAsForeign)
	}
	if guest == nil {
		return s.useForeign(ctx)
	}
	s.backend, s.host = guest, guest.Description
	s.cleanups.push(guest.Leave)
	// Controllers that run alone use the caller's credentials, and have no deletion log.
	if s.config.Mode == config.Alone {
		s.observe(audit.Absent(errNotFollowed), deletions.FindNoOwner)
		return nil
	}
	return s.join(guest)
}

func (s *existingStart) useForeign(ctx context.Context) error {
	version, facts, err := backend.AskServer(ctx, s.server, s.client, s.config.StartTimeout)
	if err != nil {
		return err
	}
	s.backend = backend.Foreign(s.client, flags.PodsFirst(version, facts, s.config.Manager.Args))
	s.observe(audit.Absent(errNotFollowed), deletions.FindNoOwner)
	return nil
}

// join sets up the host's credentials and logs, so that its cluster works like one that this
// process started.
func (s *existingStart) join(guest *attach.Guest) error {
	// Use kcmenv's own user, whose requests stay out of the deletion log.
	s.server.Own, s.server.CollectorUser, s.server.ManagerUser = guest.Own, guest.Collector, guest.Manager
	if err := s.makeClient(); err != nil {
		return err
	}
	s.plane.Adopt()
	if err := s.followLogs(guest.Description); err != nil {
		return fmt.Errorf("read the logs of the attached cluster: %w; start it again, with a TMPDIR that this process can see", err)
	}
	return nil
}

func (s *existingStart) followLogs(host attach.Description) error {
	for _, path := range host.Logs {
		if err := s.guard.ReadLog(path); err != nil {
			return err
		}
	}
	if host.Audit == (audit.Paths{}) {
		s.observe(plane.CallersAudit(), deletions.FindNoOwner)
		return nil
	}
	log, err := audit.Open(host.Audit)
	if err != nil {
		return err
	}
	s.cleanups.push(log.Close)
	// A shell command asks about what has already happened, so it reads the log from the start.
	if s.config.Mode == config.Visited {
		s.observe(log, deletions.FindNoOwner)
		return nil
	}
	if err := log.SkipPast(); err != nil {
		return err
	}
	s.observe(log, s.client.FindOwner)
	return nil
}

func (s *existingStart) checkSettings(context.Context) error {
	if features := s.backend.Features(); !features.Foreign {
		warnOfServerFlags(s.server.Flags, s.host, s.logger)
		return checkAsGuest(s.config, features, s.host.Verb, s.logger)
	}
	warnAsForeigner(s.config, s.logger)
	return nil
}

func (s *existingStart) takeBaseline(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.StartTimeout)
	defer cancel()
	return s.backend.TakeBaseline(ctx)
}

func (s *existingStart) startControllersBeside(ctx context.Context) error {
	warnAlone(s.config, s.backend.Features(), s.logger)
	s.backend = backend.Beside(s.backend, s.newControllers(&kcm.Establisher{}, writes.NewIndex(s.log)))
	return s.backend.StartControllers(ctx, s.config)
}
