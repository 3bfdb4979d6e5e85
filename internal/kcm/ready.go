package kcm

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// The log is the only sign of readiness, because the process opens no port and kcmenv may not
// create an object as a probe. These messages are the same from Kubernetes 1.30 to 1.38.
const (
	collectorReady = "Proceeding to collect garbage"
	cachesAwaited  = "Waiting for caches to sync"
	cachesSynced   = "Caches are synced"

	// quietSpell is how long a process that is waiting for no cache must be silent to count as
	// ready. Some controllers log nothing that shows they are ready.
	quietSpell = time.Second
)

var (
	skipped    = regexp.MustCompile(`(Controller is disabled by a feature gate|Warning: skipping controller|Skipping a cloud provider controller)".*?\bcontroller"?[=:]"([a-z0-9-]+)"(?:.*requiredFeatureGates"?[=:](\S*\]))?`)
	missingAPI = regexp.MustCompile(`failed to list \*(\S+): (?:the server could not find the requested resource|404 page not found)`)
)

// awaitControllers waits for the controllers other than the garbage collector.
func awaitControllers(ctx context.Context, p *process.Process, selection controllers.Selection) error {
	// Informers start only once every controller is built, so a synced cache means that all skipped
	// controllers have been logged. The exception is the token controller, whose cache syncs
	// earlier and so does not count.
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

// skippedError returns an error if the output says that a controller was skipped, and that
// controller was asked for by name or is the garbage collector. A skipped garbage collector would
// never report that it is ready.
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
