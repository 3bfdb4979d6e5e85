package attach

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// A Guest is the Backend of a cluster that another process hosts.
type Guest struct {
	Description
	// Own is the config of the user that kcmenv makes its own requests as.
	Own *rest.Config

	session  string
	http     *http.Client
	patience time.Duration
	logger   *logging.Logger
	// silent is set from when the host has failed to answer until it is heard again.
	silent    atomic.Bool
	hangUp    context.CancelFunc
	listening sync.WaitGroup
}

var _ backend.Backend = &Guest{}

func newGuest(path string, logger *logging.Logger) *Guest {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	transport := &http.Transport{DialContext: dial, ExpectContinueTimeout: math.MaxInt64}
	return &Guest{session: rand.Text(), http: &http.Client{Transport: transport}, patience: defaultPatience, logger: logger, hangUp: func() {}}
}

func (g *Guest) hostName() string {
	if g.Verb == "" {
		return "the kcmenv that runs the cluster"
	}
	return fmt.Sprintf(`the cluster's host, "kcmenv %s" (process %d),`, g.Verb, g.PID)
}

// StartItWith returns the advice to start a host's subcommand again, with more flags.
func StartItWith(verb, flags string) string {
	return fmt.Sprintf(`start it with "kcmenv %s %s"`, verb, flags)
}

func (g *Guest) openSession() error {
	lifetime, hangUp := context.WithCancel(context.Background())
	g.hangUp = hangUp
	defer time.AfterFunc(g.patience, hangUp).Stop()
	opening, err := http.NewRequestWithContext(lifetime, http.MethodPost, origin+sessionPath+"?"+g.session, nil)
	if err != nil {
		return err
	}
	stream, err := g.http.Do(opening) //nolint:bodyclose // The goroutine closes it.
	if err != nil {
		return err
	}
	g.listening.Add(1)
	go func() {
		defer g.listening.Done()
		defer stream.Body.Close()
		var failure string
		for decoder := json.NewDecoder(stream.Body); decoder.Decode(&failure) == nil; {
			g.silent.Store(false)
			if failure != "" {
				g.logger.Error(errors.New(failure), "kcmenv "+g.Verb+" reports")
			}
		}
	}()
	return nil
}

// Leave has the host undo what it has done for this guest, and disconnects.
func (g *Guest) Leave() error {
	defer g.disconnect()
	err := tell(context.Background(), g, leave, nothing{})
	if errors.Is(err, errSilent) {
		g.logger.Warn(err, "what kcmenv did for this suite is undone only when the host wakes")
	}
	// If the host has ended, so has its cluster.
	if errors.Is(err, errSilent) || errors.Is(err, errEnded) {
		return nil
	}
	return err
}

func (g *Guest) disconnect() {
	g.hangUp()
	g.listening.Wait()
	g.http.CloseIdleConnections()
}

// ask is call for a question that an explanation asks in passing, perhaps many times. It does not
// wait again for a host that is known to be silent.
func ask[In, Out any](ctx context.Context, g *Guest, m method[In, Out], argument In) (none Out, _ error) {
	if g.silent.Load() {
		return none, fmt.Errorf("%s %w", g.hostName(), errSilent)
	}
	return call(ctx, g, m, argument)
}

// Features implements backend.Backend.
func (g *Guest) Features() backend.Features { return g.Has }

// Status implements backend.Backend.
func (g *Guest) Status(controller string) controllers.Status {
	now, err := ask(context.Background(), g, askStatus, controller)
	if err != nil {
		return controllers.Status{Controller: controller, State: controllers.Unknown, Cause: err}
	}
	return controllers.Status{Controller: controller, State: now.State, Cause: errors.New(now.Cause)}
}

// SetsUp implements backend.Backend.
func (g *Guest) SetsUp(_ context.Context, controller string) bool {
	return slices.Contains(g.Has.Controllers, controller) && g.Status(controller).Runs()
}

// StartControllers implements backend.Backend. Only the host chooses what runs.
func (*Guest) StartControllers(context.Context, config.Config) error { return backend.ErrExisting }

// StopControllers implements backend.Backend. The host's controllers keep running.
func (*Guest) StopControllers() error { return nil }

// PauseCollector implements backend.Backend.
func (g *Guest) PauseCollector(ctx context.Context) error {
	return g.tellCollector(ctx, pauseCollector)
}

// ResumeCollector implements backend.Backend.
func (g *Guest) ResumeCollector(ctx context.Context) error {
	return g.tellCollector(ctx, resumeCollector)
}

func (g *Guest) tellCollector(ctx context.Context, m method[nothing, nothing]) error {
	if !slices.Contains(g.Has.Controllers, controllers.GarbageCollector) {
		return errors.New("the attached cluster has no garbage collector; " + StartItWith(g.Verb, "--controllers +gc"))
	}
	return tell(ctx, g, m, nothing{})
}

// Sweep implements backend.Backend.
func (g *Guest) Sweep(ctx context.Context, namespace kube.Object) error {
	return tell(ctx, g, sweepNamespace, namespace)
}

// Steer implements backend.Backend.
func (g *Guest) Steer(ctx context.Context, wish nodes.Wish) error {
	if g.Has.Nodes == 0 {
		return errors.New("the attached cluster has no simulated nodes; " + StartItWith(g.Verb, "--nodes 3"))
	}
	return tell(ctx, g, steer, wish)
}

// Grant implements backend.Backend.
func (g *Guest) Grant(ctx context.Context, wanted rbac.Grant) error {
	return tell(ctx, g, grant, wanted)
}

// Install implements backend.Backend.
func (g *Guest) Install(ctx context.Context, webhooks sweep.Webhooks) error {
	return tell(ctx, g, install, webhooks)
}

// TakeBaseline implements backend.Backend.
func (g *Guest) TakeBaseline(ctx context.Context) error { return tell(ctx, g, takeBaseline, nothing{}) }

// Reset implements backend.Backend.
func (g *Guest) Reset(ctx context.Context) error { return tell(ctx, g, reset, nothing{}) }

// Activity implements backend.Backend.
func (g *Guest) Activity(ctx context.Context, query activity.Query) (activity.Activity, error) {
	return call(ctx, g, askActivity, query)
}

// Claim implements backend.Backend.
func (g *Guest) Claim(ctx context.Context, namespace string) error {
	return tell(ctx, g, claim, namespace)
}

// ClaimedByOthers implements backend.Backend.
func (g *Guest) ClaimedByOthers(ctx context.Context) []string {
	names, _ := ask(ctx, g, claimedByOthers, nothing{}) // A host that does not answer fails the test in other ways.
	return names
}
