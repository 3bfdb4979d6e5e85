// Package access lets kcmtest and the kcmenv command reach an Environment's private state without
// adding to the public API. Package kcmenv sets the function variables in its init function.
package access

import (
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

// An Environment is a *kcmenv.Environment. That type cannot be named here, because package
// kcmenv imports this one.
type Environment interface{ Envtest() *envtest.Environment }

var (
	// Cluster returns the Environment's running cluster, or an error that says to call Start.
	Cluster func(Environment) (*cluster.Cluster, error)
	// SetExtras sets the options that Environment has no field for. Call it before Start.
	SetExtras func(Environment, config.Extras)
)
