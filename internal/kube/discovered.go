package kube

import (
	"context"
	"net/http"
	"slices"
	"sync"
)

// discovered is a cached discovery result, with the requests that produced it. Repeating those as
// conditional requests is far quicker than decoding a new result.
type discovered struct {
	api API

	mu sync.Mutex
	// conditional holds each request, with the ETag of its answer.
	conditional []*http.Request
	// untagged is set if some answer had no ETag.
	untagged bool
}

// recording returns a transport that records in d the requests that pass through it.
func (d *discovered) recording(next http.RoundTripper) http.RoundTripper {
	return RoundTripperFunc(func(request *http.Request) (*http.Response, error) {
		response, err := next.RoundTrip(request)
		d.mu.Lock()
		defer d.mu.Unlock()
		if err != nil || response.Header.Get("ETag") == "" {
			d.untagged = true
			return response, err
		}
		again := request.Clone(context.Background())
		again.Header.Set("If-None-Match", response.Header.Get("ETag"))
		d.conditional = append(d.conditional, again)
		return response, nil
	})
}

// current reports whether the API server would answer the same now.
func (d *discovered) current(transport http.RoundTripper) bool {
	return d != nil && !d.untagged && !slices.ContainsFunc(d.conditional, func(request *http.Request) bool {
		response, err := transport.RoundTrip(request)
		return err != nil || response.Body.Close() != nil || response.StatusCode != http.StatusNotModified
	})
}

// Discover returns what the server serves now. It uses the same discovery requests
// as the controllers do.
func (c *Client) Discover(ctx context.Context) (API, error) {
	known := c.discovered.Load()
	if !known.current(c.transport(ctx)) {
		known = &discovered{}
		var err error
		if known.api, err = c.discoverThrough(known.recording(c.transport(ctx))); err != nil {
			return API{}, err
		}
		c.discovered.Store(known)
	}
	api := known.api
	api.Kinds = slices.Clone(api.Kinds)
	return api, nil
}
