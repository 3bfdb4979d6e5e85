package backend

import (
	"context"
	"slices"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// Beside returns the Backend of a ControllerManager that is used by itself. It runs, beside the
// cluster of another Backend, the controllers that kcmenv does not already run there.
func Beside(cluster Backend, own *Controllers) Backend {
	return beside{Backend: cluster, own: own, pause: new(pause)}
}

type beside struct {
	Backend
	own   *Controllers
	pause *pause
}

func (b beside) Features() Features {
	features, own := b.Backend.Features(), b.own.features()
	features.Controllers, features.Binary = slices.Concat(features.Controllers, own.Controllers), own.Binary
	return features
}

func (b beside) StartControllers(ctx context.Context, cfg config.Config) error {
	return b.own.Start(ctx, cfg, b.Backend.Features().Controllers)
}

func (b beside) StopControllers() error { return b.own.Stop() }

// collectsElsewhere reports whether to ask the cluster's own Backend about the garbage collector.
func (b beside) collectsElsewhere() bool {
	return b.own.features().Binary == "" || slices.Contains(b.Backend.Features().Controllers, controllers.GarbageCollector)
}

func (b beside) PauseCollector(ctx context.Context) error {
	if b.collectsElsewhere() {
		return b.Backend.PauseCollector(ctx)
	}
	return b.own.pauseFor(b.pause)
}

func (b beside) ResumeCollector(ctx context.Context) error {
	if b.collectsElsewhere() {
		return b.Backend.ResumeCollector(ctx)
	}
	return b.own.resume(ctx)
}
