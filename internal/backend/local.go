package backend

import (
	"maps"
	"slices"
	"sync"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// A Local is a cluster that this process runs. Each suite that uses it has a Suite as its Backend:
// the one that started the cluster, and each guest.
type Local struct {
	controllers *Controllers
	nodes       nodes.Nodes
	sweeper     *sweep.Sweeper
	monitor     *activity.Monitor
	grants      *rbac.Grants
	own         *Suite

	// mu guards suites, and the fields of each that say so.
	mu       sync.Mutex
	suites   map[int]*Suite
	admitted int
}

// NewLocal starts finishing deletions, as the controllers' Config asks. The caller must stop it.
func NewLocal(c *Controllers, simulated nodes.Nodes, log *audit.Log, record *deletions.Record) *Local {
	l := &Local{controllers: c, nodes: simulated, grants: rbac.NewGrants(c.Client), suites: map[int]*Suite{}}
	l.sweeper = sweep.New(sweep.Cluster{
		Client: c.Client, Status: l.status, PodsFirst: c.PodsFirst, HoldCollector: c.HoldCollector,
		Writes: c.Writes, Record: record, Logger: c.Logger, Nodes: simulated,
	})
	l.monitor = activity.NewMonitor(activity.Cluster{
		Client: c.Client, Log: log, Guard: c.Guard, Nodes: simulated,
		Controllers: func() []string { return c.features().Controllers }, Status: l.status,
		Hasten: l.sweeper.Hasten, FastNamespaces: c.Config.FastNamespaceDeletion, FinishPods: c.Config.FinishPodDeletion,
	})
	if c.Config.FastNamespaceDeletion {
		l.sweeper.WatchNamespaces()
	}
	if c.Config.FinishPodDeletion {
		l.sweeper.WatchPods()
	}
	l.own = l.Admit()
	return l
}

// Stop ends the work on deletions.
func (l *Local) Stop() { l.sweeper.Stop() }

// Own returns the Suite of the process that runs the cluster.
func (l *Local) Own() *Suite { return l.own }

// Admit returns a Suite for a guest, who must Leave. Until it takes a baseline, its Reset is that of Own.
func (l *Local) Admit() *Suite {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.admitted++
	s := &Suite{local: l, id: l.admitted, pause: new(pause)}
	l.suites[s.id] = s
	return s
}

func (l *Local) allSuites() []*Suite {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Collect(maps.Values(l.suites))
}

func (l *Local) status(controller string) controllers.Status {
	if controller == binaries.Scheduler {
		return l.nodes.SchedulerStatus()
	}
	return l.controllers.Status(controller)
}
