// Package access lets kcmtest and the command reach what an Environment holds,
// without adding to the public API. Package kcmenv sets the functions when it is loaded.
package access

import (
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/cluster"
	"github.com/kcmenv/envtest-kcm/internal/config"
)

// An Environment is a *kcmenv.Environment, which cannot be named here because its package imports this one.
type Environment interface{ Envtest() *envtest.Environment }

var (
	// Cluster returns the running cluster, or an error that says to start one.
	Cluster func(Environment) (*cluster.Cluster, error)
	// SetExtras gives the settings that have no field, before Start.
	SetExtras func(Environment, config.Extras)
)
