package backend

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kcm"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/plane"
)

// A Choice is a kube-controller-manager binary and the controllers to run with it.
type Choice struct {
	Binary    string
	Version   binaries.Version
	Selection controllers.Selection
	// Available lists the controllers that the binary has. It is empty if the binary was not asked.
	Available []string
}

// Choose selects the controllers to run. It asks the binary which controllers it has,
// unless all the wanted ones exist in every version.
func Choose(ctx context.Context, cfg config.Config, nodes bool, binary string, version binaries.Version) (Choice, error) {
	choice := Choice{Binary: binary, Version: version}
	selection, err := controllers.Select(controllers.KnownCatalog().WithNodes(nodes), cfg.Lists...)
	if err == nil && selection.WithinBasic() {
		choice.Selection = selection
		return choice, nil
	}
	catalog, err := kcm.ReadCatalog(ctx, binary, cfg.StartTimeout)
	if err != nil {
		return Choice{}, err
	}
	choice.Available = catalog.Names()
	choice.Selection, err = controllers.Select(catalog.WithNodes(nodes), cfg.Lists...)
	return choice, err
}

// AskServer returns an API server's version and the facts about it. The facts come from
// its flags, if those are known, and from its version endpoint.
func AskServer(ctx context.Context, server plane.Server, client *kube.Client, timeout time.Duration) (string, flags.ServerFacts, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	info, err := client.Version(ctx)
	if err != nil {
		return "", flags.ServerFacts{}, fmt.Errorf("reach the API server at %s: %w; start it first", server.Admin.Host, err)
	}
	facts := server.Facts()
	if len(facts.EmulatedVersion) == 0 && info.EmulationMinor != "" && info.EmulationMinor != strings.TrimSuffix(info.Minor, "+") {
		facts.EmulatedVersion = []string{info.EmulationMajor + "." + info.EmulationMinor}
	}
	return info.GitVersion, facts, nil
}
