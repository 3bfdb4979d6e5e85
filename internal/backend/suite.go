package backend

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// A Suite is the Backend of one user of a Local cluster. It remembers what it has done for that
// user, so that Leave can undo it.
type Suite struct {
	local   *Local
	id      int
	pause   *pause
	steered nodes.Journal

	// local.mu guards these. baseline is nil until one has been taken.
	baseline   *sweep.Baseline
	webhooks   sweep.Webhooks
	namespaces []string
}

var _ Backend = &Suite{}

func (s *Suite) locked(do func()) {
	s.local.mu.Lock()
	defer s.local.mu.Unlock()
	do()
}

// Features implements Backend.
func (s *Suite) Features() Features {
	features, cfg := s.local.controllers.features(), s.local.controllers.Config
	features.Nodes, features.FastNamespaceDeletion, features.FinishPodDeletion = cfg.Nodes, cfg.FastNamespaceDeletion, cfg.FinishPodDeletion
	return features
}

// Status implements Backend.
func (s *Suite) Status(controller string) controllers.Status { return s.local.status(controller) }

// SetsUp implements Backend.
func (s *Suite) SetsUp(_ context.Context, controller string) bool { return s.Status(controller).Runs() }

// StartControllers implements Backend.
func (s *Suite) StartControllers(ctx context.Context, cfg config.Config) error {
	return s.local.controllers.Start(ctx, cfg, nil)
}

// StopControllers implements Backend.
func (s *Suite) StopControllers() error { return s.local.controllers.Stop() }

// PauseCollector implements Backend. A caller that has given up meanwhile gets no pause.
func (s *Suite) PauseCollector(ctx context.Context) error {
	if err := s.local.controllers.pauseFor(s.pause); err != nil {
		return err
	}
	if err := kube.Ended(ctx); err != nil {
		s.local.controllers.endPause(s.pause)
		return fmt.Errorf("pause the garbage collector: %w", err)
	}
	return nil
}

// ResumeCollector implements Backend. It ends other suites' pauses too.
func (s *Suite) ResumeCollector(ctx context.Context) error { return s.local.controllers.resume(ctx) }

// Sweep implements Backend.
func (s *Suite) Sweep(_ context.Context, namespace kube.Object) error {
	s.local.sweeper.Sweep(namespace)
	return nil
}

// Steer implements Backend.
func (s *Suite) Steer(ctx context.Context, wish nodes.Wish) error {
	journal := &s.steered
	if s == s.local.own {
		journal = &nodes.Journal{} // It never leaves.
	}
	return s.local.nodes.Steer(ctx, wish, journal)
}

// Grant implements Backend. Reset keeps what it applies.
func (s *Suite) Grant(ctx context.Context, grant rbac.Grant) error {
	objects, err := s.local.grants.Apply(ctx, s.id, grant)
	if err != nil {
		return err
	}
	return s.currentBaseline().Pin(ctx, s.local.controllers.Client, grant.Account, objects)
}

// Install implements Backend.
func (s *Suite) Install(_ context.Context, webhooks sweep.Webhooks) error {
	s.locked(func() { s.webhooks = webhooks })
	return nil
}

// TakeBaseline implements Backend.
func (s *Suite) TakeBaseline(ctx context.Context) error {
	baseline, err := sweep.TakeBaseline(ctx, s.local.controllers.Client)
	s.locked(func() { s.baseline = baseline })
	return err
}

// Relist brings some resources up to date in the baseline that TakeBaseline has just taken.
func (s *Suite) Relist(ctx context.Context, resources ...string) error {
	return s.currentBaseline().Relist(ctx, s.local.controllers.Client, resources...)
}

// TakeLaunchersBaseline is TakeBaseline for a cluster that another launcher is setting up.
func (s *Suite) TakeLaunchersBaseline(ctx context.Context) error {
	baseline, err := sweep.TakeLaunchersBaseline(ctx, s.local.controllers.Client)
	s.locked(func() { s.baseline = baseline })
	return err
}

func (s *Suite) currentBaseline() (baseline *sweep.Baseline) {
	s.locked(func() { baseline = cmp.Or(s.baseline, s.local.own.baseline) })
	return baseline
}

// Reset implements Backend.
func (s *Suite) Reset(ctx context.Context) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	baseline := s.currentBaseline()
	lapsed, err := s.local.grants.ForgetLapsed(ctx, s.id)
	for _, account := range lapsed {
		baseline.Unpin(account)
	}
	if err != nil {
		return fmt.Errorf("reset did not begin: %w", err)
	}
	return s.local.sweeper.Reset(ctx, baseline)
}

// Activity implements Backend.
func (s *Suite) Activity(ctx context.Context, query activity.Query) (activity.Activity, error) {
	others := sets.New(s.ClaimedByOthers(ctx)...)
	s.locked(func() { others.Insert(s.namespaces...) })
	others.Delete(query.Own...)
	return s.local.monitor.Look(ctx, func(home string) bool { return !others.Has(home) }, query.TimedChange)
}

// Claim implements Backend.
func (s *Suite) Claim(_ context.Context, namespace string) error {
	s.locked(func() { s.namespaces = append(s.namespaces, namespace) })
	return nil
}

// ClaimedByOthers implements Backend.
func (s *Suite) ClaimedByOthers(context.Context) (namespaces []string) {
	for _, other := range s.local.allSuites() {
		if other != s {
			s.locked(func() { namespaces = append(namespaces, other.namespaces...) })
		}
	}
	return namespaces
}

// Leave undoes what has been done for a guest: its pause, webhooks, grants and steering.
// The objects that its tests made stay.
func (s *Suite) Leave(ctx context.Context) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	var webhooks sweep.Webhooks
	s.locked(func() {
		webhooks = s.webhooks
		delete(s.local.suites, s.id)
	})
	s.local.controllers.endPause(s.pause)
	// The webhooks go first. Nobody serves them any more, so they could refuse the rest.
	errs := []error{webhooks.Remove(ctx, s.local.controllers.Client)}
	revoked, err := s.local.grants.Revoke(ctx, s.id)
	errs = append(errs, err, s.local.nodes.Undo(ctx, &s.steered))

	// A guest that came later has all that in its baseline, and must not bring it back.
	undone := slices.Concat(webhooks.Objects(), revoked, s.steered.Objects())
	for _, other := range s.local.allSuites() {
		if baseline := other.currentBaseline(); baseline != s.local.own.currentBaseline() {
			errs = append(errs, baseline.Retake(ctx, s.local.controllers.Client, undone))
		}
	}
	return errors.Join(errs...)
}
