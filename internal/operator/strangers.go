package operator

import (
	"context"
	"io"
	"maps"
	"net/http"
	"slices"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A stranger is an open watch that is not a Manager's. It may belong to an operator that cannot be seen.
type stranger struct {
	io.ReadCloser
	operator *Operator
	request  faults.Request
	ended    func() error
}

// Observed returns a copy of a config whose watches show in Strangers, and whose writes reach the Tap.
func (o *Operator) Observed(config *rest.Config) *rest.Config {
	return kube.Intercept(config, func(r *http.Request, next http.RoundTripper) (*http.Response, error) {
		if r.Context().Value(managedKey{}) != nil {
			return next.RoundTrip(r)
		}
		request := faults.Parse(r)
		response, err := o.send(o.managerOf(r.Context()), request, r, next)
		if err == nil && response.StatusCode == http.StatusOK && request.Verb == "watch" {
			s := &stranger{ReadCloser: response.Body, operator: o, request: request, ended: r.Context().Err}
			o.locked(func() { o.strangers[s] = true })
			response.Body = s
		}
		return response, err
	})
}

// managerOf returns the manager whose reconcile has a context, or nil. A reconciler may use the test's client.
func (o *Operator) managerOf(ctx context.Context) *Manager {
	if r, known := ctx.Value(recordKey{}).(*record); known && r.controller.manager.operator == o {
		return r.controller.manager
	}
	return nil
}

func (s *stranger) Close() error {
	s.operator.locked(func() { delete(s.operator.strangers, s) })
	return s.ReadCloser.Close()
}

// Strangers returns the resources that something other than a Manager is watching within a scope.
func (o *Operator) Strangers(covers scope.Func) (resources []string) {
	var strangers []*stranger
	o.locked(func() { strangers = slices.Collect(maps.Keys(o.strangers)) })
	for _, s := range strangers {
		if s.ended() == nil && covers(s.request.Namespace) {
			resources = append(resources, s.request.GroupResource().String())
		}
	}
	slices.Sort(resources)
	return slices.Compact(resources)
}
