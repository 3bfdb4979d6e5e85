package attach

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

const (
	// origin is a placeholder for the start of each URL, since every request goes to the socket.
	origin = "http://host"
	// patience is how long a guest waits for the answer to a quick call, and how long it
	// goes on waiting after the deadline of any other call.
	patience = 5 * time.Second
)

var errSilent = errors.New("is it suspended, as by Ctrl-Z?")

// A Guest is a connection to the process that hosts a cluster.
type Guest struct {
	Description
	// Own is the config of the user that kcmenv makes its own requests as.
	Own *rest.Config

	session   string
	http      *http.Client
	leave     context.CancelFunc
	listening sync.WaitGroup
}

func newGuest(path string) *Guest {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", path)
	}
	return &Guest{session: rand.Text(), http: &http.Client{Transport: &http.Transport{DialContext: dial}}, leave: func() {}}
}

func (g *Guest) openSession(logger *logging.Logger) error {
	lifetime, leave := context.WithCancel(context.Background())
	g.leave = leave
	defer time.AfterFunc(patience, leave).Stop()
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
			logger.Error(errors.New(failure), "kcmenv "+g.Verb+" reports")
		}
	}()
	return nil
}

// Close disconnects from the host. If this guest has paused the garbage collector, the host
// resumes it, unless another guest has paused it too.
func (g *Guest) Close() {
	g.leave()
	g.listening.Wait()
	g.http.CloseIdleConnections()
}

// call calls a method on the host. It passes ctx's deadline on and waits a little beyond
// it, because the host's own time-out error says what the host was waiting for.
func (m method[In, Out]) call(ctx context.Context, g *Guest, argument In) (result Out, _ error) {
	in := request[In]{Session: g.session, Argument: argument}
	in.Deadline, _ = ctx.Deadline()
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			kube.Sleep(longer, patience)
		}
		cancel()
	})()

	out, err := m.exchange(longer, g, in)
	if !in.Deadline.IsZero() && !time.Now().Before(in.Deadline) {
		<-ctx.Done() // The host's timer may have fired a moment before ours.
	}
	switch {
	case err != nil && ctx.Err() != nil:
		return result, fmt.Errorf("the kcmenv that runs the cluster has not answered: %w", context.Cause(ctx))
	case err != nil:
		return result, fmt.Errorf("the kcmenv that ran the cluster has ended; start it again (%w)", err)
	case len(out.Late) > 0:
		return result, nodes.LateError{Objects: out.Late}
	case out.Error != "":
		return result, hostError{message: out.Error, timedOut: out.TimedOut}
	}
	return out.Result, nil
}

func (m method[In, Out]) exchange(ctx context.Context, g *Guest, in request[In]) (out response[Out], _ error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	asking, err := http.NewRequestWithContext(ctx, http.MethodPost, origin+string(m), bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	answer, err := g.http.Do(asking)
	if err != nil {
		return out, errors.Unwrap(err) // The placeholder URL would only confuse.
	}
	defer answer.Body.Close()
	return out, json.NewDecoder(answer.Body).Decode(&out)
}

// callQuickly calls a method that the host should answer at once, and gives up after patience.
func (m method[In, Out]) callQuickly(g *Guest, argument In) (Out, error) {
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	defer time.AfterFunc(patience, func() { cancel(errSilent) }).Stop()
	return m.call(ctx, g, argument)
}

// A hostError is an error from the host. Only its text, and whether it was a time-out,
// cross the socket.
type hostError struct {
	message  string
	timedOut bool
}

func (e hostError) Error() string { return e.message }

func (e hostError) Is(target error) bool { return e.timedOut && target == context.DeadlineExceeded }

// Status returns the state of one of the host's controllers.
func (g *Guest) Status(controller string) controllers.Status {
	now, err := askStatus.callQuickly(g, controller)
	if err != nil {
		return controllers.Status{Controller: controller, State: controllers.Dead, Cause: err}
	}
	return controllers.Status{Controller: controller, State: now.State, Cause: errors.New(now.Cause)}
}

// PauseCollector stops the host's garbage collector until ResumeCollector or Close.
func (g *Guest) PauseCollector() error {
	_, err := pause.callQuickly(g, nothing{})
	return err
}

// ResumeCollector resumes the host's garbage collector, and returns once it works again.
func (g *Guest) ResumeCollector(ctx context.Context) error {
	_, err := resume.call(ctx, g, nothing{})
	return err
}

// Sweep asks the host to start emptying and finalizing a terminating namespace.
func (g *Guest) Sweep(namespace kube.Object) error {
	_, err := sweepNamespace.callQuickly(g, namespace)
	return err
}

// TakeBaseline asks the host to note which objects exist now. This guest's Reset then keeps
// those, rather than the ones that the cluster started with.
func (g *Guest) TakeBaseline(ctx context.Context) error {
	_, err := takeBaseline.call(ctx, g, nothing{})
	return err
}

// Reset asks the host to remove every object that is not in the baseline.
func (g *Guest) Reset(ctx context.Context) error {
	_, err := reset.call(ctx, g, nothing{})
	return err
}

// SetPodState sets the state of pods on the host's simulated nodes.
func (g *Guest) SetPodState(ctx context.Context, target kube.Object, state kubelet.State) error {
	_, err := setPodState.call(ctx, g, podState{Target: target, State: state})
	return err
}

// SetNodeReady takes one of the host's simulated nodes down, or brings it back.
func (g *Guest) SetNodeReady(ctx context.Context, name string, ready bool) error {
	_, err := setNodeReady.call(ctx, g, nodeState{Name: name, Ready: ready})
	return err
}

// LeaveWebhooks asks the host to remove the given webhooks when this guest disconnects.
func (g *Guest) LeaveWebhooks(installed sweep.Webhooks) error {
	_, err := leaveWebhooks.callQuickly(g, installed)
	return err
}

// ClaimNamespace marks a namespace as belonging to one of this guest's tests, so that other
// guests leave it out of their failure reports.
func (g *Guest) ClaimNamespace(name string) error {
	_, err := claimNamespace.callQuickly(g, name)
	return err
}

// OtherNamespaces returns the namespaces that other guests have claimed.
func (g *Guest) OtherNamespaces() []string {
	names, _ := otherNamespaces.callQuickly(g, nothing{}) // An error only makes a report longer.
	return names
}
