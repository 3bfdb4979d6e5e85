package kube

import (
	"net/http"

	"k8s.io/client-go/rest"
)

// Intercept returns a copy of a config whose requests all go through roundTrip.
func Intercept(config *rest.Config, roundTrip func(r *http.Request, next http.RoundTripper) (*http.Response, error)) *rest.Config {
	config = rest.CopyConfig(config)
	config.Wrap(func(next http.RoundTripper) http.RoundTripper { return interceptor{roundTrip: roundTrip, next: next} })
	return config
}

type interceptor struct {
	roundTrip func(*http.Request, http.RoundTripper) (*http.Response, error)
	next      http.RoundTripper
}

func (i interceptor) RoundTrip(r *http.Request) (*http.Response, error) {
	return i.roundTrip(r, i.next)
}

// WrappedRoundTripper lets client-go reach the connections, to close them or to upgrade one.
func (i interceptor) WrappedRoundTripper() http.RoundTripper { return i.next }
