package attach

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/process"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

const errorPoll = 100 * time.Millisecond

// A Collector pauses and resumes the garbage collector, whether this process or a host runs it.
type Collector interface {
	PauseCollector() error
	ResumeCollector(context.Context) error
}

// Nodes controls the simulated nodes, whether this process or a host simulates them.
type Nodes interface {
	SetPodState(ctx context.Context, target kube.Object, state kubelet.State) error
	SetNodeReady(ctx context.Context, name string, ready bool) error
}

// A Host holds the operations that the process which runs a cluster offers to its guests.
type Host struct {
	// A guest makes no other call until Describe says that the cluster has started.
	Describe  func(context.Context) (Description, error)
	Status    func(controller string) controllers.Status
	Collector Collector
	Nodes     func() (Nodes, error)
	Finisher  func() *sweep.Sweeper
	// Reset returns the cluster to its state at the start. It is used for a guest that has
	// not taken a baseline of its own.
	Reset  func(context.Context) error
	Logger *logging.Logger
}

// A session is what a host remembers of one guest.
type session struct {
	pausing    bool
	baseline   *sweep.Baseline
	namespaces []string
	webhooks   sweep.Webhooks
}

type server struct {
	Host

	// mu guards sessions. It is also held while a guest pauses the garbage collector, so
	// that another guest that disconnects at the same moment cannot undo the pause.
	mu       sync.Mutex
	sessions map[string]*session
}

// Serve accepts guests until stop is called. port is the API server's port, by which guests
// find the socket.
func (h Host) Serve(guard *process.Guard, port string) (stop func() error, _ error) {
	listener, err := guard.Listen(port)
	if err != nil {
		return nil, err
	}
	s, mux := &server{Host: h, sessions: map[string]*session{}}, http.NewServeMux()
	mux.HandleFunc(sessionPath, s.holdSession)
	describe.handle(mux, s.describe)
	askStatus.handle(mux, s.status)
	pause.handle(mux, s.pause)
	resume.handle(mux, s.resume)
	sweepNamespace.handle(mux, s.sweep)
	takeBaseline.handle(mux, s.takeBaseline)
	reset.handle(mux, s.reset)
	setPodState.handle(mux, s.setPodState)
	setNodeReady.handle(mux, s.setNodeReady)
	leaveWebhooks.handle(mux, s.leaveWebhooks)
	claimNamespace.handle(mux, s.claimNamespace)
	otherNamespaces.handle(mux, s.otherNamespaces)
	serving := &http.Server{Handler: mux}
	go serving.Serve(listener) //nolint:errcheck // It ends only when it is closed.
	return serving.Close, nil
}

func (m method[In, Out]) handle(mux *http.ServeMux, do func(context.Context, request[In]) (Out, error)) {
	mux.HandleFunc(string(m), func(w http.ResponseWriter, r *http.Request) {
		var in request[In]
		var out response[Out]
		err := json.NewDecoder(r.Body).Decode(&in)
		ctx := r.Context()
		if !in.Deadline.IsZero() {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadline(ctx, in.Deadline)
			defer cancel()
		}
		if err == nil {
			out.Result, err = do(ctx, in)
		}
		if late := (nodes.LateError{}); errors.As(err, &late) {
			out.Late = late.Objects
		}
		if err != nil {
			out.Error, out.TimedOut = err.Error(), errors.Is(err, context.DeadlineExceeded)
		}
		_ = json.NewEncoder(w).Encode(out) // It fails only if the guest has gone.
	})
}

// holdSession keeps a guest's session open, and streams the host's errors to the guest. The
// session ends when the connection closes, which the kernel ensures however the guest dies.
func (s *server) holdSession(w http.ResponseWriter, r *http.Request) {
	id := r.URL.RawQuery
	s.mu.Lock()
	s.sessions[id] = &session{}
	s.mu.Unlock()
	defer s.endSession(r.Context(), id)
	since, sent := time.Now(), 0
	for http.NewResponseController(w).Flush() == nil && kube.Sleep(r.Context(), errorPoll) {
		for _, err := range s.Logger.ErrorsSince(since)[sent:] {
			_ = json.NewEncoder(w).Encode(err.Error()) // The flush tells whether the guest is there.
			sent++
		}
	}
}

// endSession undoes a guest's pause and removes its webhooks. A guest that was killed has
// had no chance to do so itself.
func (s *server) endSession(ctx context.Context, id string) {
	ended := s.forget(ctx, id)
	if err := ended.webhooks.Remove(context.WithoutCancel(ctx), s.Finisher().Client); err != nil {
		s.Logger.Error(err, "a suite that was attached has left a webhook that nobody serves")
	}
}

// forget removes a session and returns it. If that guest had paused the garbage collector
// and no remaining guest has, forget resumes it.
func (s *server) forget(ctx context.Context, id string) *session {
	s.mu.Lock()
	defer s.mu.Unlock()
	ended := s.sessions[id]
	delete(s.sessions, id)
	if ended.pausing && !slices.ContainsFunc(slices.Collect(maps.Values(s.sessions)), func(other *session) bool { return other.pausing }) {
		noWait, cancel := context.WithCancel(ctx)
		cancel()
		_ = s.Collector.ResumeCollector(noWait) // Nobody is left to wait for it.
	}
	return ended
}

func (s *server) inSession(id string, do func(*session) error) (nothing, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sessions[id] == nil {
		return nothing{}, errors.New("the environment has been stopped")
	}
	return nothing{}, do(s.sessions[id])
}

func (s *server) describe(ctx context.Context, _ request[nothing]) (Description, error) {
	description, err := s.Describe(ctx)
	description.Protocol = protocol
	return description, err
}

func (s *server) status(_ context.Context, r request[string]) (status, error) {
	now := s.Status(r.Argument)
	if now.Cause == nil {
		return status{State: now.State}, nil
	}
	return status{State: now.State, Cause: now.Cause.Error()}, nil
}

func (s *server) pause(_ context.Context, r request[nothing]) (nothing, error) {
	return s.inSession(r.Session, func(own *session) error {
		own.pausing = true
		return s.Collector.PauseCollector()
	})
}

func (s *server) resume(ctx context.Context, _ request[nothing]) (nothing, error) {
	s.mu.Lock()
	for _, each := range s.sessions {
		each.pausing = false
	}
	s.mu.Unlock()
	return nothing{}, s.Collector.ResumeCollector(ctx)
}

func (s *server) sweep(_ context.Context, r request[kube.Object]) (nothing, error) {
	s.Finisher().Sweep(r.Argument)
	return nothing{}, nil
}

func (s *server) takeBaseline(ctx context.Context, r request[nothing]) (nothing, error) {
	baseline, err := sweep.TakeBaseline(ctx, s.Finisher().Client)
	return s.inSession(r.Session, func(own *session) error {
		own.baseline = &baseline
		return err
	})
}

func (s *server) reset(ctx context.Context, r request[nothing]) (nothing, error) {
	var baseline *sweep.Baseline
	_, err := s.inSession(r.Session, func(own *session) error {
		baseline = own.baseline
		return nil
	})
	if err != nil {
		return nothing{}, err
	} else if baseline == nil {
		return nothing{}, s.Reset(ctx)
	}
	return nothing{}, s.Finisher().Reset(ctx, *baseline)
}

func (s *server) setPodState(ctx context.Context, r request[podState]) (nothing, error) {
	simulated, err := s.Nodes()
	if err == nil {
		err = simulated.SetPodState(ctx, r.Argument.Target, r.Argument.State)
	}
	return nothing{}, err
}

func (s *server) setNodeReady(ctx context.Context, r request[nodeState]) (nothing, error) {
	simulated, err := s.Nodes()
	if err == nil {
		err = simulated.SetNodeReady(ctx, r.Argument.Name, r.Argument.Ready)
	}
	return nothing{}, err
}

func (s *server) leaveWebhooks(_ context.Context, r request[sweep.Webhooks]) (nothing, error) {
	return s.inSession(r.Session, func(own *session) error {
		own.webhooks = r.Argument
		return nil
	})
}

func (s *server) claimNamespace(_ context.Context, r request[string]) (nothing, error) {
	return s.inSession(r.Session, func(own *session) error {
		own.namespaces = append(own.namespaces, r.Argument)
		return nil
	})
}

func (s *server) otherNamespaces(_ context.Context, r request[nothing]) (namespaces []string, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, other := range s.sessions {
		if id != r.Session {
			namespaces = append(namespaces, other.namespaces...)
		}
	}
	return namespaces, nil
}
