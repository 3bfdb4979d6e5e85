package plane

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"reflect"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// A headStart lets envtest's Start return as soon as the API server answers. The server then needs
// a second or more to become healthy, mostly idle, and an administrator can already use it.
//
// envtest waits for a status of 200 from a URL that anybody may ask, and the server has none so
// early. So envtest is given a URL of ours, which says 200 once the server says anything.
type headStart struct {
	address string
	client  *http.Client
	// health is the URL that envtest would have asked. It is nil until the server is launched.
	health atomic.Pointer[url.URL]
}

// newHeadStart returns nil if it cannot listen. stop ends the listening.
func newHeadStart() (_ *headStart, stop func()) {
	listener, err := net.Listen("tcp", net.JoinHostPort(loopback, "0"))
	if err != nil {
		return nil, func() {}
	}
	// As in envtest, a health check sends no secret and trusts any certificate.
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}
	h := &headStart{address: listener.Addr().String(), client: &http.Client{Transport: transport}}
	server := &http.Server{Handler: h}
	go server.Serve(listener) //nolint:errcheck // It fails only when it is closed.
	return h, func() { _ = server.Close() }
}

// divert points a launch's health check at h. With an envtest that it does not know, it does nothing.
func (h *headStart) divert(l launch) {
	check := l.field("HealthCheck")
	if check.Kind() != reflect.Struct || !check.FieldByName("URL").CanSet() {
		return
	}
	if asked, known := check.FieldByName("URL").Addr().Interface().(*url.URL); known {
		health := *asked
		h.health.Store(&health)
		*asked = url.URL{Scheme: "http", Host: h.address}
	}
}

func (h *headStart) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if h.ask(r.Context()) == 0 {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
}

// ask returns the status of the server's health check, or 0 if there is no answer.
func (h *headStart) ask(ctx context.Context) int {
	health := h.health.Load()
	if health == nil {
		return 0
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, health.String(), nil)
	if err != nil {
		return 0
	}
	response, err := h.client.Do(request)
	if err != nil {
		return 0
	}
	defer response.Body.Close()
	_, _ = io.Copy(io.Discard, response.Body) // This only lets the connection be used again.
	return response.StatusCode
}

// UntilHealthy calls work while the API server finishes starting, and returns once both are done.
// If the server fails instead, the context of work ends. After a failure, see FellOver.
func (p *Plane) UntilHealthy(ctx context.Context, logger *logging.Logger, work func(context.Context) error) error {
	if p.headStart == nil || p.headStart.health.Load() == nil {
		return work(ctx)
	}
	defer p.headStart.client.CloseIdleConnections()
	starting, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	verdict := make(chan error, 1)
	go func() {
		err := p.awaitHealth(starting)
		if err != nil {
			giveUp(err)
		}
		verdict <- err
	}()
	workErr := work(starting)

	// The work slows the server down, so its time counts only from here.
	timeout := p.env.ControlPlaneStartTimeout
	defer time.AfterFunc(timeout, func() { giveUp(fmt.Errorf("the API server is not healthy after %s", timeout)) }).Stop()
	err := cmp.Or(<-verdict, workErr)
	// The work may have failed only because the server was slow to start. A bad CRD would fail again.
	if err != nil && ctx.Err() == nil && !apierrors.IsInvalid(err) && !apierrors.IsBadRequest(err) {
		p.fellOver = true
		logger.Info(retrying, "reason", err.Error())
	}
	return err
}

func (p *Plane) awaitHealth(ctx context.Context) error {
	for p.headStart.ask(ctx) != http.StatusOK {
		for _, part := range p.parts {
			if !part.runs() {
				return errors.New(part.log.Name() + " has exited")
			}
		}
		if !kube.Sleep(ctx, healthPoll) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// FellOver reports whether UntilHealthy has failed in a way that the head start may be to blame for.
// The next Plane then takes none, and so starts as envtest does.
func (p *Plane) FellOver() bool { return p.fellOver }
