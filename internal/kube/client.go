// Package kube is kcmenv's own client of an API server.
package kube

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"k8s.io/apiextensions-apiserver/pkg/client/clientset/clientset"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/transport"
	"k8s.io/client-go/util/connrotation"
)

const (
	dialTimeout = 30 * time.Second

	// UserAgent is the user agent of a Client's requests.
	UserAgent = "kcmenv"
	// PingPath is the path that Responds requests.
	PingPath = "/livez/ping"
)

// A Client has no rate limit, logs no warnings, and owns its connections.
type Client struct {
	kubernetes.Interface
	Metadata   metadata.Interface
	Dynamic    dynamic.Interface
	Extensions clientset.Interface

	config     *rest.Config
	http       *http.Client
	dialer     *connrotation.Dialer
	discovered atomic.Pointer[discovered]
}

// NewClient returns a Client that acts as config's user.
func NewClient(config *rest.Config) (*Client, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.RateLimiter, config.Timeout = -1, nil, 0
	config.UserAgent = UserAgent
	config.WarningHandler, config.WarningHandlerWithContext = nil, rest.NoWarnings{}
	config.ContentConfig = rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf}
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: dialTimeout}).DialContext
	}
	c := &Client{config: config, dialer: connrotation.NewDialer(config.Dial)}
	config.Dial = c.dialer.DialContext

	config.Wrap(readAhead)
	config.Wrap(impersonate)
	config.Wrap(overrideUserAgent)

	var err error
	if c.http, err = rest.HTTPClientFor(config); err != nil {
		return nil, err
	}
	if c.Interface, err = kubernetes.NewForConfigAndClient(config, c.http); err != nil {
		return nil, err
	}
	if c.Metadata, err = metadata.NewForConfigAndClient(config, c.http); err != nil {
		return nil, err
	}
	if c.Dynamic, err = dynamic.NewForConfigAndClient(config, c.http); err != nil {
		return nil, err
	}
	if c.Extensions, err = clientset.NewForConfigAndClient(config, c.http); err != nil {
		return nil, err
	}
	return c, nil
}

// Close closes the connections, and so ends their goroutines.
func (c *Client) Close() { c.dialer.CloseAll() }

// Healthy reports whether the API server and its etcd work. If this user may not ask, it
// assumes that they do.
func (c *Client) Healthy(ctx context.Context) bool {
	err := c.Discovery().RESTClient().Get().AbsPath("/healthz").Do(ctx).Error()
	return err == nil || Refused(err)
}

// Responds reports whether the API server answers at all within a time.
func (c *Client) Responds(ctx context.Context, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return !Unreachable(c.Discovery().RESTClient().Get().AbsPath(PingPath).Do(ctx).Error())
}

// Unreachable reports whether a request failed with no answer from the API server.
func Unreachable(err error) bool {
	var answer apierrors.APIStatus
	return err != nil && !errors.As(err, &answer)
}

// Refused reports whether a request failed because of who made it.
func Refused(err error) bool { return apierrors.IsForbidden(err) || apierrors.IsUnauthorized(err) }

// RoundTripperFunc is a function that serves as an http.RoundTripper.
type RoundTripperFunc func(*http.Request) (*http.Response, error)

// RoundTrip calls f.
func (f RoundTripperFunc) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

// WithContext makes the requests of a client that takes no context obey ctx.
func WithContext(ctx context.Context, next http.RoundTripper) http.RoundTripper {
	return RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
		return readAhead(next).RoundTrip(r.WithContext(ctx))
	})
}

// An Identity is a user to act as. The zero value is the client's own.
type Identity = transport.ImpersonationConfig

type identityKey struct{}

// As returns a context under which a Client's requests impersonate a user.
func As(ctx context.Context, user Identity) context.Context {
	return context.WithValue(ctx, identityKey{}, user)
}

func impersonate(next http.RoundTripper) http.RoundTripper {
	return RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
		if user, _ := r.Context().Value(identityKey{}).(Identity); user.UserName != "" {
			return transport.NewImpersonatingRoundTripper(user, next).RoundTrip(r)
		}
		return next.RoundTrip(r)
	})
}

type userAgentKey struct{}

// WithUserAgent returns a context under which a Client's requests have another user agent.
func WithUserAgent(ctx context.Context, agent string) context.Context {
	return context.WithValue(ctx, userAgentKey{}, agent)
}

func overrideUserAgent(next http.RoundTripper) http.RoundTripper {
	return RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
		if agent, set := r.Context().Value(userAgentKey{}).(string); set {
			r = r.Clone(r.Context())
			r.Header.Set("User-Agent", agent)
		}
		return next.RoundTrip(r)
	})
}

// readAhead reads each response's whole body before returning it, except for a watch. If a context
// ends while client-go is reading a body, client-go not only returns the error but also prints it
// on the caller's standard error.
func readAhead(next http.RoundTripper) http.RoundTripper {
	return RoundTripperFunc(func(r *http.Request) (*http.Response, error) {
		response, err := next.RoundTrip(r)
		if err != nil || r.URL.Query().Has("watch") {
			return response, err
		}
		if _, err := ReadBody(response); err != nil {
			return nil, err
		}
		return response, nil
	})
}

// ReadBody returns a response's whole body, and leaves it to be read again.
func ReadBody(response *http.Response) ([]byte, error) {
	body, err := io.ReadAll(response.Body)
	err = errors.Join(err, response.Body.Close())
	response.Body = io.NopCloser(bytes.NewReader(body))
	return body, err
}
