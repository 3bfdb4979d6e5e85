// Package cluster puts one cluster together, and offers what tests and the command do with it.
//
// Starting a cluster is a list of steps, which depends on how much of it kcmenv runs (see
// config.Mode). The steps choose the cluster's backend.Backend, so no operation has to check
// whether it may change the cluster. A step that creates something pushes its clean-up onto a stack, and both Stop and a
// failed start unwind that stack.
package cluster

import (
	"errors"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/report"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A Cluster is the running state behind an Environment, a ControllerManager that is used by
// itself, or an invocation of the kcmenv command.
type Cluster struct {
	backend.Backend

	config config.Config
	logger *logging.Logger
	// admin is the caller's config, and client makes kcmenv's own requests.
	admin   *rest.Config
	client  *kube.Client
	scheme  *runtime.Scheme
	reports *report.Builder

	cleanups stack
}

// A stack holds clean-ups, which run in reverse order.
type stack []func() error

func (s *stack) push(cleanUp func() error) { *s = append(*s, cleanUp) }

func (s *stack) pushInfallible(cleanUp func()) {
	s.push(func() error {
		cleanUp()
		return nil
	})
}

// unwind runs every clean-up, even if some fail.
func (s *stack) unwind() error {
	var errs []error
	for _, cleanUp := range slices.Backward(*s) {
		errs = append(errs, cleanUp())
	}
	*s = nil
	return errors.Join(errs...)
}

// Stop undoes what the start has done.
func (c *Cluster) Stop() error {
	exportArtifacts(c.config, c.reports.Guard, c.logger, c.ExportLogs)
	return errors.Join(c.StopControllers(), c.cleanups.unwind())
}

// Existing reports whether something else started the cluster and its controllers. Such a
// cluster keeps running after Stop.
func (c *Cluster) Existing() bool { return c.config.Mode == config.Existing }

// Serves reports whether cfg points to this cluster's API server.
func (c *Cluster) Serves(cfg *rest.Config) bool {
	theirs, _, err := rest.DefaultServerUrlFor(cfg)
	ours, _, ourErr := rest.DefaultServerUrlFor(c.admin)
	return err == nil && ourErr == nil && theirs.Host == ours.Host
}

// Reports returns what builds the reports on the cluster.
func (c *Cluster) Reports() *report.Builder { return c.reports }

// Operator returns what watches the managers that tests run.
func (c *Cluster) Operator() *operator.Operator { return c.reports.Operator }

// Namespaces returns which test each namespace belongs to.
func (c *Cluster) Namespaces() *scope.Namespaces { return c.reports.Namespaces }
