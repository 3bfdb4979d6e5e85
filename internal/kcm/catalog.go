package kcm

import (
	"context"
	"fmt"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// ReadCatalog asks a kube-controller-manager which controllers it has.
func ReadCatalog(ctx context.Context, binary string, startTimeout time.Duration) (controllers.Catalog, error) {
	ctx, cancel := binaries.WithPatience(ctx, startTimeout)
	defer cancel()
	help, err := binaries.Ask(ctx, binaries.ControllerManager, binary, "--help")
	if err != nil {
		return controllers.Catalog{}, err
	}
	catalog, err := controllers.ParseCatalog(help)
	if err != nil {
		return controllers.Catalog{}, fmt.Errorf("%s: %w", binary, err)
	}
	return catalog, nil
}
