package operator

import (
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

// NoticingWatches returns a copy of a config whose watches show in Strangers.
func (o *Operator) NoticingWatches(config *rest.Config) *rest.Config {
	return kube.Intercept(config, func(r *http.Request, next http.RoundTripper) (*http.Response, error) {
		response, err := next.RoundTrip(r)
		if err != nil || response.StatusCode != http.StatusOK || r.Context().Value(managedKey{}) != nil {
			return response, err
		}
		if request := faults.Parse(r); request.Verb == "watch" {
			s := &stranger{ReadCloser: response.Body, operator: o, request: request, ended: r.Context().Err}
			o.locked(func() { o.strangers[s] = true })
			response.Body = s
		}
		return response, nil
	})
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
