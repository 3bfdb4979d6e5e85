package cluster

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// An ownStart has the steps for a cluster that kcmenv starts entirely.
type ownStart struct {
	localStart
	plane *plane.Plane
}

func (s *ownStart) findBinaries(ctx context.Context) error {
	return s.chooseBinaries(ctx, func(fetcher *binaries.Fetcher, request binaries.Request) (binaries.Result, error) {
		return fetcher.Resolve(ctx, request)
	})
}

func (s *ownStart) startPlane(ctx context.Context) error {
	if err := s.useAudit(s.plane.OpenAudit(s.guard, s.logger)); err != nil {
		return err
	}
	s.cleanups.push(s.plane.Stop)
	server, err := s.plane.Start(ctx, s.planeOptions())
	if err != nil {
		return err
	}
	s.server = server
	s.cleanups.push(s.plane.Uninstall)
	return nil
}

// untilHealthy takes steps while the API server finishes starting.
func (s *ownStart) untilHealthy(steps ...step) step {
	return func(ctx context.Context) error {
		return s.plane.UntilHealthy(ctx, s.logger, func(ctx context.Context) error { return take(ctx, steps...) })
	}
}

func (s *ownStart) awaitPaths(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.config.StartTimeout)
	defer cancel()
	if err := s.client.AwaitPaths(ctx); err != nil {
		return fmt.Errorf("wait for the API server to set up its paths: %w; %s", err, cure.RaiseTimeout)
	}
	return nil
}

// warmCRDs has the API server set up each kind now, while it is idle, and not when the garbage collector asks.
// A kind with a conversion webhook is left out, since that is not served yet.
func (s *ownStart) warmCRDs(ctx context.Context) error {
	var kinds []kube.Kind
	for _, crd := range s.plane.Fields().CRDs {
		if kind := kube.KindOf(crd); kind.Version != "" && kube.ConversionWebhook(crd) == "" {
			kinds = append(kinds, kind)
		}
	}
	s.client.List(ctx, kinds, "") // A failure only leaves the work for later.
	return nil
}

// startControllers starts the controllers and takes the baseline. Where it can, it does both at
// once, because the controllers spend most of their start waiting.
func (s *ownStart) startControllers(ctx context.Context) error {
	group, both := errgroup.WithContext(ctx)
	// The caller's flags may make the controllers create other things too, such as a lease.
	if len(s.config.Manager.Args.AsStrings(nil)) > 0 {
		group.SetLimit(1)
	}
	group.Go(func() error { return take(both, s.controllers.Launch, s.nodes.AwaitStart) })
	group.Go(func() error { return s.backend.TakeBaseline(both) })
	if err := group.Wait(); err != nil {
		return err
	}
	return s.local.Own().Relist(ctx, s.setUpByControllers()...)
}

// setUpByControllers returns the resources that the controllers write as they start. What they write belongs in the baseline.
func (s *ownStart) setUpByControllers() (resources []string) {
	for controller, resource := range map[string]string{
		controllers.ServiceAccount:         "serviceaccounts",
		controllers.RootCAPublisher:        "configmaps",
		controllers.ClusterRoleAggregation: "clusterroles.rbac.authorization.k8s.io",
	} {
		if s.choice.Selection.Has(controller) {
			resources = append(resources, resource)
		}
	}
	return resources
}

// offer accepts guests if the kcmenv command started the cluster. A cluster that a test
// started stays private to that test.
func (s *ownStart) offer(context.Context) error {
	s.started.Store(true)
	if s.config.Verb != "" {
		s.acceptGuests(attach.Port(s.server.Own))
	}
	return nil
}
