package report

import (
	"context"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A Builder gathers the reports on one cluster.
type Builder struct {
	explain.Cluster
	Log        *audit.Log
	Guard      *process.Guard
	Logger     *logging.Logger
	Namespaces *scope.Namespaces
	// Hooks are run before a test uses the cluster.
	Hooks *caller.Hooks

	mu      sync.Mutex
	printed []printed
	// timedOut holds the objects whose deletion a wait has timed out on, with the causes.
	timedOut []explain.Explained
}

// list returns the objects in some namespaces, where "" stands for the whole cluster.
func (b *Builder) list(ctx context.Context, namespaces ...string) (all kube.Listing, _ error) {
	if len(namespaces) == 0 {
		return all, nil
	}
	api, err := b.Client.Discover(ctx)
	if err != nil {
		return all, err
	}
	for _, namespace := range namespaces {
		listing := b.Client.List(ctx, api.Kinds, namespace)
		all.Objects, all.Failed = append(all.Objects, listing.Objects...), append(all.Failed, listing.Failed...)
	}
	return all, nil
}

// scopes returns the namespaces that reports may list, or "" for the whole cluster. A cluster that
// kcmenv did not start also holds other people's objects, so there it is only kcmtest's namespaces.
func (b *Builder) scopes() []string {
	if b.Foreign {
		return b.Namespaces.Live()
	}
	return []string{metav1.NamespaceAll}
}
