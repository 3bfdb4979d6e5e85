// Package activity tells whether a cluster's controllers, scheduler and simulated parts have anything
// left to do.
//
// The real programs cannot be asked. But if all their threads are asleep at one instant, and no
// request is unfinished, then they have dealt with every change so far. The cluster is "at rest", and
// only a timer or a new request can wake it. The timers that matter follow from the cluster's objects.
package activity

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

const (
	// Horizon is how far ahead a timer counts as something left to do. It allows for the two seconds
	// that Settle promises, and for the time that it takes to return.
	Horizon = 2250 * time.Millisecond

	// reactionTime is how long a change is given to reach the controllers, where nothing shows that
	// it has: because the system does not show threads, or because other tests keep the servers awake.
	reactionTime = 500 * time.Millisecond
	// crowdedTime replaces it if other tests keep the controllers themselves awake.
	crowdedTime = 3 * time.Second
)

// A Query is what a test asks about.
type Query struct {
	// Own holds its namespaces. Those that have been claimed for other tests are left out.
	Own []string
	// TimedChange is when one of its operator's timers last changed something. Only the operator
	// can tell that from a poll that writes what is already there.
	TimedChange time.Time
}

// An Activity is what a cluster is doing within a scope.
type Activity struct {
	// Pending says what is left to do, or is "" if nothing is.
	Pending string
	// Stalled is set if that is a controller that cannot work now, and may never again.
	Stalled bool
	// Worked is when the control plane last changed something.
	Worked time.Time
}

// Cluster is what a Monitor looks at.
type Cluster struct {
	Client *kube.Client
	Log    *audit.Log
	Guard  *process.Guard
	Nodes  nodes.Nodes
	// Controllers returns the names of those that have been chosen, and Status knows the scheduler too.
	Controllers func() []string
	Status      func(controller string) controllers.Status
	// Hasten finishes a namespace's deletion without the namespace controller's delay.
	Hasten func(namespace kube.Object)
	// FastNamespaces and FinishPods are set if kcmenv finishes those deletions by itself.
	FastNamespaces, FinishPods bool
}

// A Monitor watches the activity of one cluster.
type Monitor struct {
	Cluster
	requests *requests
}

// NewMonitor returns a Monitor that observes the cluster's audit log from now on.
func NewMonitor(cluster Cluster) *Monitor {
	m := &Monitor{Cluster: cluster, requests: newRequests()}
	cluster.Log.Subscribe(m.requests)
	return m
}

// Look returns what the cluster is doing now. If nothing is pending, then the caches that feed the
// API server's watches are current too. covers must make no request.
func (m *Monitor) Look(ctx context.Context, covers scope.Func, timedChange time.Time) (Activity, error) {
	if off := m.Log.Off(); off != nil {
		return Activity{}, fmt.Errorf("kcmenv cannot see what the cluster is doing, because %w", off)
	}
	l := &look{Monitor: m, covers: covers, timedChange: timedChange, began: time.Now()}
	l.before = l.tally()
	for _, check := range []func(context.Context) (string, error){l.starting, l.awake, l.simulating, l.waiting, l.changed} {
		if pending, err := check(ctx); pending != "" || err != nil {
			return Activity{Pending: pending, Stalled: l.stalled, Worked: l.before.worked}, err
		}
	}
	return Activity{Worked: l.before.worked}, nil
}

// A look is one call of Look. Each of its checks returns what is pending, or "".
type look struct {
	*Monitor
	covers             scope.Func
	timedChange, began time.Time
	stalled            bool
	before             tally
	// timers holds those that have been found so far.
	timers []timer
}

func (l *look) tally() tally {
	l.Log.Sync()
	return l.requests.tally(l.covers, l.timedChange)
}

func (l *look) starting(context.Context) (string, error) {
	for _, name := range append(l.Controllers(), binaries.Scheduler) {
		switch status := l.Status(name); status.State {
		case controllers.Starting, controllers.Stalled:
			l.stalled = status.State == controllers.Stalled
			return name + " " + status.String(), nil
		case controllers.Dead:
			return "", fmt.Errorf("%s %s", name, status)
		}
	}
	return "", nil
}

// awake checks that the cluster is at rest.
func (l *look) awake(context.Context) (string, error) {
	if l.before.unfinished != "" {
		return l.before.unfinished, nil
	}
	servers, clients := l.programs()
	quiet := l.began.Sub(l.before.changed)
	switch {
	case len(servers) == 2 && l.rests(slices.Concat(servers, clients)) == process.Asleep:
		l.requests.noteRest(l.began)
	case quiet < reactionTime:
		return "the cluster is still reacting to " + l.before.lastChange, nil
	case l.rests(clients) != process.Awake:
	case quiet < crowdedTime || l.began.Sub(l.before.servedOthers) > reactionTime:
		return "kube-controller-manager or the scheduler is still running, or is suspended", nil
	}
	return "", nil
}

// programs returns the process ids of etcd and the API server, as far as they are known, and of the rest.
func (l *look) programs() (servers, clients []int) {
	for pid, name := range l.Guard.Running() {
		if name == binaries.Etcd || name == binaries.APIServer {
			servers = append(servers, pid)
		} else {
			clients = append(clients, pid)
		}
	}
	return servers, clients
}

// rests is like process.Observe. But a controller that waits for an answer counts as awake, even if
// that is for another test, because this test's work may be queued behind it.
func (l *look) rests(pids []int) process.Wakefulness {
	state := process.Observe(pids)
	if state == process.Awake {
		return state
	}
	if after := l.tally(); after.serving || after.served != l.before.served {
		return process.Awake
	}
	return state
}

func (l *look) simulating(ctx context.Context) (string, error) {
	pending, err := l.Nodes.Pending(ctx, l.covers)
	for _, work := range pending {
		what := "the simulated nodes have yet to deal with " + work.Object
		switch {
		case work.Timer == nil:
			return what, nil
		// A failure that lasts is a stable state, once a retry has had its chance.
		case work.Timer.Retry:
			l.add(what, l.began, l.before.changed.Add(nodes.LongestRetry+reactionTime))
		default:
			l.add(what, work.Timer.Due, work.Timer.Due.Add(reactionTime))
		}
	}
	return "", err
}

// changed checks that nothing has happened during the look, which would make its findings useless.
func (l *look) changed(ctx context.Context) (string, error) {
	if err := l.Log.Check(ctx, l.Client); err != nil {
		return "", err
	}
	after := l.tally()
	switch {
	case after.unfinished != "":
		return after.unfinished, nil
	case !after.changed.Equal(l.before.changed):
		return "the cluster is still reacting to " + after.lastChange, nil
	default:
		return "", nil
	}
}
