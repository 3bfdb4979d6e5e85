//go:build unix

package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/process"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A suite notes what it is asked to do. Its Reset is the test's.
type suite struct {
	backend.Backend
	reset func(context.Context) error
	did   kit.Buffer
}

func (s *suite) Reset(ctx context.Context) error {
	defer fmt.Fprintln(&s.did, "reset")
	return s.reset(ctx)
}

func (s *suite) Leave(context.Context) error {
	fmt.Fprintln(&s.did, "leave")
	return nil
}

func guestAt(t *testing.T, socket string) *Guest {
	g := newGuest(socket, new(kit.Buffer).Logger())
	g.Verb, g.PID = "up", 42
	t.Cleanup(g.disconnect)
	return g
}

func attachTo(t *testing.T, s *suite) (_ *Guest, stopHost func() error) {
	guard, err := process.NewGuard("", "kcmenv-")
	kit.Must(t, err)
	t.Cleanup(func() { kit.Must(t, guard.Close()) })
	port := filepath.Base(guard.Dir())
	stop, err := Host{Admit: func() Suite { return s }, Logger: new(kit.Buffer).Logger()}.Serve(guard, port)
	kit.Must(t, err)
	t.Cleanup(func() { kit.Must(t, stop()) })
	g := guestAt(t, process.FindSockets(port)[0])
	kit.Must(t, g.openSession())
	return g, stop
}

func TestWhatAnErrorKeepsAcrossTheSocket(t *testing.T) {
	for name, test := range map[string]struct {
		sent           error
		timedOut, late bool
	}{
		"none":       {},
		"plain":      {sent: errors.New("out of order")},
		"a time-out": {sent: fmt.Errorf("two are left: %w", context.DeadlineExceeded), timedOut: true},
		"late pods":  {sent: nodes.LateError{Objects: []kube.Object{kube.Named(kube.PodKind(), "shop", "web")}}, late: true},
	} {
		g, _ := attachTo(t, &suite{reset: func(context.Context) error { return test.sent }})
		got := g.Reset(t.Context())
		if fmt.Sprint(got) != fmt.Sprint(test.sent) || errors.Is(got, context.DeadlineExceeded) != test.timedOut || errors.As(got, &nodes.LateError{}) != test.late {
			t.Errorf("%s: got %#v", name, got)
		}
	}
}

func TestEveryCallHasALimitAndGetsTheHostsAccountOfIt(t *testing.T) {
	g, _ := attachTo(t, &suite{reset: func(ctx context.Context) error {
		if deadline, _ := ctx.Deadline(); time.Until(deadline) > time.Second {
			return fmt.Errorf("allowed %s", time.Until(deadline).Round(10*time.Second))
		}
		<-ctx.Done()
		return errors.New("two are left")
	}})
	kit.WantError(t, g.Reset(context.Background()), "allowed 30s")
	kit.WantError(t, g.Reset(kit.Within(t, time.Second)), "two are left")
}

func TestAGuestLeavesOnceHoweverItEnds(t *testing.T) {
	for name, end := range map[string]func(*Guest){
		"stopped": func(g *Guest) { kit.Must(t, g.Leave()) },
		"killed":  (*Guest).disconnect,
	} {
		s := &suite{}
		g, _ := attachTo(t, s)
		end(g)
		s.did.AwaitLine(t, "leave")
		kit.WantError(t, g.Reset(t.Context()), errLeft.Error())
		if did := s.did.String(); did != "leave\n" {
			t.Errorf("%s: did %q", name, did)
		}
	}
}

func TestACallInProgressEndsBeforeItsGuestLeaves(t *testing.T) {
	began, finish := make(chan struct{}), make(chan struct{})
	s := &suite{reset: func(context.Context) error {
		close(began)
		<-finish
		return nil
	}}
	g, _ := attachTo(t, s)
	go g.Reset(t.Context()) //nolint:errcheck // Only the order matters.
	<-began
	g.disconnect()
	time.AfterFunc(2*heartbeat, func() { close(finish) })
	s.did.AwaitLine(t, "leave")
	kit.WantText(t, s.did.String(), "reset\nleave")
}

func TestAHostThatHasEndedIsNamed(t *testing.T) {
	g, stopHost := attachTo(t, &suite{})
	kit.Must(t, stopHost())
	kit.WantError(t, g.Reset(t.Context()), `"kcmenv up" (process 42)`, "has ended")
	kit.Must(t, g.Leave())
}

func TestASuspendedHostIsNeverGivenACallThatHasFailed(t *testing.T) {
	// The kernel accepts connections for a process that is suspended.
	listener, err := net.Listen("unix", filepath.Join(t.TempDir(), "s"))
	kit.Must(t, err)
	g := guestAt(t, listener.Addr().String())
	g.patience = 200 * time.Millisecond
	kit.WantError(t, g.Reset(context.Background()), `"kcmenv up" (process 42)`, "suspended")
	if status := g.Status(controllers.GarbageCollector); status.State != controllers.Unknown {
		t.Errorf("the collector %s", status)
	}

	read := make(chan error, 2)
	woken := &http.Server{Handler: http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		_, err := io.ReadAll(r.Body)
		read <- err
	})}
	defer woken.Close()
	go woken.Serve(listener) //nolint:errcheck // It ends when it is closed.
	if err := <-read; err == nil {
		t.Error("the host got the whole call")
	}
}
