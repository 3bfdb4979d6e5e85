package kcm

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// With no port open, and no object that may be created as a probe, the log is
// the only sign of readiness. These messages are the same from 1.30 to 1.37.
const (
	collectorReady = "Proceeding to collect garbage"
	cachesAwaited  = "Waiting for caches to sync"
	cachesSynced   = "Caches are synced"

	// quietSpell is how long a process that awaits no cache must have been
	// silent to count as ready. Some controllers log nothing that tells.
	quietSpell = time.Second
)

var (
	errNotReady = errors.New("not ready")

	skipped    = regexp.MustCompile(`(Controller is disabled by a feature gate|Warning: skipping controller|Skipping a cloud provider controller)".*?\bcontroller"?[=:]"([a-z0-9-]+)"(?:.*requiredFeatureGates"?[=:](\S*\]))?`)
	missingAPI = regexp.MustCompile(`failed to list \*(\S+): the server could not find the requested resource`)
)

// awaitControllers waits for the controllers other than the garbage collector.
func awaitControllers(ctx context.Context, p *process.Process, selection controllers.Selection) error {
	// Informers start once every controller is built, except the token
	// controller's. So any other synced cache means that all skips are logged.
	early := 0
	if selection.Has(controllers.ServiceAccountToken) {
		early = 1
	}
	var awaited, synced int
	var lastLine time.Time
	return p.AwaitLog(ctx, func(lines string) (bool, error) {
		if lines != "" {
			lastLine = time.Now()
		}
		if err := skippedError(lines, selection); err != nil {
			return false, err
		}
		if match := missingAPI.FindStringSubmatch(lines); match != nil {
			return true, missingAPIError(match[1], selection)
		}
		awaited, synced = awaited+strings.Count(lines, cachesAwaited), synced+strings.Count(lines, cachesSynced)
		quiet := !lastLine.IsZero() && time.Since(lastLine) > quietSpell
		return synced >= awaited && (synced > early || quiet), nil
	})
}

// skippedError reports a controller that does not run, if it was asked for by name
// or is the garbage collector, whose readiness would never come.
func skippedError(output string, selection controllers.Selection) error {
	for _, match := range skipped.FindAllStringSubmatch(output, -1) {
		message, name, gates := match[1], match[2], match[3]
		switch {
		case !selection.Named(name) && name != controllers.GarbageCollector:
		case gates != "":
			return fmt.Errorf("%s needs the feature gates %s; turn them on with the API server's --feature-gates, and their APIs with its --runtime-config", name, gates)
		case strings.Contains(message, "cloud provider"):
			return fmt.Errorf("%s needs a cloud provider, which kube-controller-manager does not have; remove it from the list", name)
		default:
			return fmt.Errorf("kube-controller-manager skipped %s; %s", name, flags.Cure(name))
		}
	}
	return nil
}

// missingAPIError blames the controllers that were asked for by name, since the
// log does not say which one wants the API.
func missingAPIError(goType string, selection controllers.Selection) error {
	suspects := slices.DeleteFunc(selection.Names(), func(name string) bool {
		return !selection.Named(name) || slices.Contains(controllers.Basic(), name)
	})
	if len(suspects) == 0 {
		return nil
	}
	return fmt.Errorf("%s: the API server does not serve %s, which a controller needs; turn it on with the API server's --runtime-config",
		strings.Join(suspects, ", "), goType)
}
