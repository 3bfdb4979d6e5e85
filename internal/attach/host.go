package attach

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// heartbeat is how often a host writes to each session.
const heartbeat = 100 * time.Millisecond

var errLeft = errors.New("the environment has been stopped")

// A Suite is the Backend of one guest. Leave undoes what it has done.
type Suite interface {
	backend.Backend
	Leave(context.Context) error
}

// A Host is the process that runs a cluster, as its guests need it.
type Host struct {
	// A guest makes no other call until Describe says that the cluster has started.
	Describe func(context.Context) (Description, error)
	Admit    func() Suite
	// Own returns the host's own Backend, for the calls that a guest may still make after it has left.
	Own    func() backend.Backend
	Logger *logging.Logger
}

type server struct {
	Host
	mux *http.ServeMux
	// stopped is set once the cluster is going, and with it whatever guests have left.
	stopped atomic.Bool

	mu       sync.Mutex
	sessions map[string]*session
}

// A session is one guest's stay.
type session struct {
	Suite
	// calls counts the calls in progress. They must end before the guest leaves, or they could
	// have an effect afterwards.
	calls sync.WaitGroup
}

// Serve accepts guests until stop is called. port is the API server's port, by which guests
// find the socket.
func (h Host) Serve(guard *process.Guard, port string) (stop func() error, _ error) {
	listener, err := guard.Listen(port)
	if err != nil {
		return nil, err
	}
	s := &server{Host: h, mux: http.NewServeMux(), sessions: map[string]*session{}}
	s.route()
	serving := &http.Server{Handler: s.mux}
	go serving.Serve(listener) //nolint:errcheck // It ends only when it is closed.
	return func() error {
		s.stopped.Store(true)
		return serving.Close()
	}, nil
}

func (s *server) route() {
	s.mux.HandleFunc(sessionPath, s.holdSession)
	handle(s, describe, func(ctx context.Context, _ request[nothing]) (Description, error) {
		description, err := s.Describe(ctx)
		description.Protocol, description.PID = protocol, os.Getpid()
		return description, err
	})
	handle(s, leave, func(ctx context.Context, r request[nothing]) (nothing, error) {
		return nothing{}, s.endSession(ctx, r.Session)
	})

	// A test's namespace may be cleaned up after its environment has been stopped.
	handle(s, askStatus, func(_ context.Context, r request[string]) (status, error) {
		now := s.Own().Status(r.Argument)
		if now.Cause == nil {
			return status{State: now.State}, nil
		}
		return status{State: now.State, Cause: now.Cause.Error()}, nil
	})
	handle(s, sweepNamespace, func(ctx context.Context, r request[kube.Object]) (nothing, error) {
		return nothing{}, s.Own().Sweep(ctx, r.Argument)
	})

	forward(s, pauseCollector, withoutArgument(Suite.PauseCollector))
	forward(s, resumeCollector, withoutArgument(Suite.ResumeCollector))
	forward(s, takeBaseline, withoutArgument(Suite.TakeBaseline))
	forward(s, reset, withoutArgument(Suite.Reset))
	forward(s, steer, Suite.Steer)
	forward(s, grant, Suite.Grant)
	forward(s, install, Suite.Install)
	forward(s, claim, Suite.Claim)
	forwardQuestion(s, askActivity, Suite.Activity)
	forwardQuestion(s, claimedByOthers, func(suite Suite, ctx context.Context, _ nothing) ([]string, error) { //nolint:revive // A method's receiver comes first.
		return suite.ClaimedByOthers(ctx), nil
	})
}

func withoutArgument(do func(Suite, context.Context) error) func(Suite, context.Context, nothing) error {
	return func(suite Suite, ctx context.Context, _ nothing) error { return do(suite, ctx) } //nolint:revive // A method's receiver comes first.
}

// forward serves a call by a method of the guest's Suite.
func forward[In any](s *server, m method[In, nothing], do func(Suite, context.Context, In) error) {
	forwardQuestion(s, m, func(suite Suite, ctx context.Context, argument In) (nothing, error) {
		return nothing{}, do(suite, ctx, argument)
	})
}

// forwardQuestion is forward for a method that has a result.
func forwardQuestion[In, Out any](s *server, m method[In, Out], do func(Suite, context.Context, In) (Out, error)) {
	handle(s, m, func(ctx context.Context, r request[In]) (result Out, _ error) {
		err := s.inSession(r.Session, func(suite Suite) (err error) {
			result, err = do(suite, ctx, r.Argument)
			return err
		})
		return result, err
	})
}

func handle[In, Out any](s *server, m method[In, Out], do func(context.Context, request[In]) (Out, error)) {
	s.mux.HandleFunc(string(m), func(w http.ResponseWriter, r *http.Request) {
		var out response[Out]
		var err error
		out.Result, err = answer(r, do)
		if late := (nodes.LateError{}); errors.As(err, &late) {
			out.Late = late.Objects
		}
		if err != nil {
			out.Error, out.TimedOut = err.Error(), errors.Is(err, context.DeadlineExceeded)
		}
		_ = json.NewEncoder(w).Encode(out) // It fails only if the guest has gone.
	})
}

func answer[In, Out any](r *http.Request, do func(context.Context, request[In]) (Out, error)) (none Out, _ error) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		return none, err
	}
	var in request[In]
	if err := json.Unmarshal(body, &in); err != nil {
		return none, err
	}
	ctx := r.Context()
	if !in.Deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, in.Deadline)
		defer cancel()
	}
	// This process may have been suspended until after the guest gave up.
	if err := kube.Ended(ctx); err != nil {
		return none, err
	}
	return do(ctx, in)
}

func (s *server) inSession(id string, do func(Suite) error) error {
	s.mu.Lock()
	own := s.sessions[id]
	if own != nil {
		own.calls.Add(1)
		defer own.calls.Done()
	}
	s.mu.Unlock()
	if own == nil {
		return errLeft
	}
	return do(own.Suite)
}

// holdSession keeps a guest's session open, and streams the host's errors to the guest. The
// session ends when the connection closes, which the kernel ensures however the guest dies.
func (s *server) holdSession(w http.ResponseWriter, r *http.Request) {
	id := r.URL.RawQuery
	admitted := &session{Suite: s.Admit()}
	s.mu.Lock()
	s.sessions[id] = admitted
	s.mu.Unlock()

	// The flush tells whether the guest is there, so the encoder's errors need not.
	stream, since, sent := json.NewEncoder(w), time.Now(), 0
	for http.NewResponseController(w).Flush() == nil && kube.Sleep(r.Context(), heartbeat) {
		_ = stream.Encode("")
		for _, err := range s.Logger.ErrorsSince(since)[sent:] {
			_ = stream.Encode(err.Error())
			sent++
		}
	}
	if err := s.endSession(r.Context(), id); err != nil && !s.stopped.Load() {
		s.Logger.Error(err, "a suite that was attached has left something behind")
	}
}

// endSession has a guest leave, unless it has already.
func (s *server) endSession(ctx context.Context, id string) error {
	s.mu.Lock()
	ended := s.sessions[id]
	delete(s.sessions, id)
	s.mu.Unlock()
	if ended == nil || s.stopped.Load() {
		return nil
	}
	ended.calls.Wait()
	return ended.Leave(context.WithoutCancel(ctx)) // The guest may die meanwhile.
}
