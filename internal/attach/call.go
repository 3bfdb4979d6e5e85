package attach

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
)

const (
	// origin is a placeholder for the start of each URL, since every request goes to the socket.
	origin = "http://host"
	// defaultPatience is how long a host may take to accept a call, and to answer once the call's
	// deadline has passed.
	defaultPatience = 5 * time.Second
)

var (
	errSilent = errors.New("has not answered; is it suspended, as by Ctrl-Z?")
	errEnded  = errors.New("has ended; start it again")
)

// call calls a method on the host, within ctx's deadline or else the default limit.
//
// The arguments are sent only once the host asks for them. So a host that is suspended is noticed
// soon, and when it wakes, it does not carry out a call that has failed.
func call[In, Out any](ctx context.Context, g *Guest, m method[In, Out], argument In) (result Out, _ error) {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	in := request[In]{Session: g.session, Argument: argument}
	in.Deadline, _ = ctx.Deadline()

	waiting, giveUp := context.WithCancelCause(context.WithoutCancel(ctx))
	defer giveUp(nil)
	unaccepted := time.AfterFunc(g.patience, func() { giveUp(errSilent) })
	defer unaccepted.Stop()
	waiting = httptrace.WithClientTrace(waiting, &httptrace.ClientTrace{Got100Continue: func() { unaccepted.Stop() }})
	defer context.AfterFunc(ctx, func() {
		// Wait beyond a deadline, because the host's own error says what it was waiting for.
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			kube.Sleep(waiting, g.patience)
			giveUp(errSilent)
		}
		giveUp(ctx.Err())
	})()

	out, err := exchange(waiting, g, m, in)
	_ = kube.Ended(ctx) // The host's timer may have fired a moment before ours.
	switch cause := context.Cause(waiting); {
	case err != nil && errors.Is(cause, errSilent):
		g.silent.Store(true)
		return result, fmt.Errorf("%s %w (%w)", g.hostName(), errSilent, context.DeadlineExceeded)
	case err != nil && cause != nil:
		return result, fmt.Errorf("%s has not answered yet: %w", g.hostName(), cause)
	case err != nil:
		return result, fmt.Errorf("%s %w (%w)", g.hostName(), errEnded, err)
	}
	g.silent.Store(false)
	switch {
	case len(out.Late) > 0:
		return result, nodes.LateError{Objects: out.Late}
	case out.Error != "":
		return result, hostError{message: out.Error, timedOut: out.TimedOut}
	default:
		return out.Result, nil
	}
}

// tell is call for a method that has no result.
func tell[In any](ctx context.Context, g *Guest, m method[In, nothing], argument In) error {
	_, err := call(ctx, g, m, argument)
	return err
}

func exchange[In, Out any](ctx context.Context, g *Guest, m method[In, Out], in request[In]) (out response[Out], _ error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	asking, err := http.NewRequestWithContext(ctx, http.MethodPost, origin+string(m), bytes.NewReader(body))
	if err != nil {
		return out, err
	}
	asking.Header.Set("Expect", "100-continue")
	answer, err := g.http.Do(asking)
	if err != nil {
		return out, errors.Unwrap(err) // The placeholder URL would only confuse.
	}
	defer answer.Body.Close()
	err = json.NewDecoder(answer.Body).Decode(&out)
	return out, err
}

// A hostError is an error from the host. Only its text, and whether it was a time-out,
// cross the socket.
type hostError struct {
	message  string
	timedOut bool
}

func (e hostError) Error() string { return e.message }

func (e hostError) Is(target error) bool { return e.timedOut && target == context.DeadlineExceeded }
