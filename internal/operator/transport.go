package operator

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// Config returns a copy of a config, through which the manager's requests are watched and disturbed.
func (m *Manager) Config(config *rest.Config) *rest.Config {
	return kube.Intercept(config, m.roundTrip)
}

type (
	// informerKey marks an informer's request, which is never refused. Whether it met a refusal would
	// depend on when the informer happened to start.
	informerKey struct{}
	// managedKey marks a request as a Manager's.
	managedKey struct{}
)

func asInformer(ctx context.Context) context.Context {
	return context.WithValue(ctx, informerKey{}, true)
}

func (m *Manager) roundTrip(r *http.Request, next http.RoundTripper) (*http.Response, error) {
	request := faults.Parse(r)
	if refusal := m.refusalOf(request, r); refusal != nil {
		return refusal.Answer(r)
	}
	r = r.WithContext(context.WithValue(r.Context(), managedKey{}, true))
	return m.operator.send(m, request, r, kube.RoundTripperFunc(func(r *http.Request) (*http.Response, error) { return m.note(r, next) }))
}

// note makes a request, and notes what has come of it.
func (m *Manager) note(r *http.Request, next http.RoundTripper) (*http.Response, error) {
	request, began := faults.Parse(r), time.Now()
	if request.Stores() {
		defer m.operator.beginWrite()()
	}
	if request.Stores() && m.onTimer(r.Context()) {
		r = audit.MarkTimed(r)
	}
	response, err := next.RoundTrip(r)
	if err != nil {
		return nil, err
	}
	key := deniedRequest{verb: request.Verb, ref: request.Ref}
	if response.StatusCode == http.StatusForbidden {
		// The request is in the audit log once its response has ended.
		body, err := kube.ReadBody(response)
		if err != nil {
			return nil, err
		}
		m.noteDenied(key, m.operator.denials.Of(response.Header.Get(audit.IDHeader)), body)
		return response, nil
	}
	m.operator.locked(func() { delete(m.denied, key) })
	if response.StatusCode == http.StatusOK && request.Verb == "watch" {
		response.Body = m.holdable(request, response, r)
	}
	if response.StatusCode < http.StatusMultipleChoices && request.Stores() && !request.Chatter() {
		body, err := kube.ReadBody(response)
		if err != nil {
			return nil, err
		}
		m.noteWrite(r.Context(), request, faults.Metadata(body), began)
	}
	return response, nil
}

// onTimer reports whether a request is known to come from a reconcile that a timer began.
func (m *Manager) onTimer(ctx context.Context) (timed bool) {
	if r, known := ctx.Value(recordKey{}).(*record); known {
		m.operator.locked(func() { timed = r.onTimer() && m.reconciling[r] })
	}
	return timed
}

// callers returns the reconciles that may have made a request. That is all that are running, if
// the request has a context of its own. The caller must hold the lock.
func (m *Manager) callers(ctx context.Context) []*record {
	if r, known := ctx.Value(recordKey{}).(*record); known {
		return []*record{r}
	}
	return slices.Collect(maps.Keys(m.reconciling))
}

type deniedRequest struct {
	verb string
	ref  audit.Ref
}

// A denied is a request of the operator's that RBAC has refused, and not allowed since.
type denied struct {
	denials []rbac.Denial
	// message is the API server's.
	message string
}

func (m *Manager) noteDenied(key deniedRequest, denials []rbac.Denial, body []byte) {
	message := faults.Message(body)
	if len(denials) == 0 || m.operator.Excuse(scope.Home(key.ref.Namespace, key.ref.Name), message) {
		return
	}
	m.operator.locked(func() { m.denied[key] = &denied{denials: denials, message: message} })
}

// TakeDenials returns what RBAC refuses the managers within a scope, unless a test expects that, or
// expects the error that a reconcile makes of it. It returns a denial again only if the request has
// been repeated.
func (o *Operator) TakeDenials(managers []*Manager, covers scope.Func) (denials []rbac.Denial) {
	for _, m := range managers {
		var all map[deniedRequest]*denied
		o.locked(func() { all = maps.Clone(m.denied) })
		for key, d := range all {
			home := scope.Home(key.ref.Namespace, key.ref.Name)
			wraps := func(i Item) bool {
				return i.Failure != nil && strings.Contains(i.Failure.Err.Error(), d.message) && i.Expected(i.Failure)
			}
			if covers(home) && !o.Excuse(home, d.message) && !slices.ContainsFunc(o.Items(managers, covers), wraps) {
				denials = append(denials, d.denials...)
				o.locked(func() { delete(m.denied, key) })
			}
		}
	}
	return denials
}
