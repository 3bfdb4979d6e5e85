package interrupt

import (
	"cmp"
	"net/http"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// Observe implements operator.Tap.
func (r *run) Observe(e *audit.Event) { r.journal.observe(e) }

// RoundTrip implements operator.Tap.
func (r *run) RoundTrip(w operator.Write) (*http.Response, error) {
	sent := faults.Metadata(faults.Body(w.HTTP))
	if w.Verb == "create" {
		w.Name = cmp.Or(w.Name, sent.Name)
	}
	byScenario := w.Manager == nil && r.inScenario()
	if byScenario {
		r.serving.RLock()
		defer r.serving.RUnlock()
	}
	switch {
	case w.Manager != nil && r.guards(w.Ref):
		return faults.Fail(w.HTTP, errGuarded)
	case !byScenario && !r.owns(w):
		return w.Next.RoundTrip(w.HTTP)
	case w.Chatter():
		// It gets no fault, but must be removed afterwards, whatever its name.
		w.Name = ""
		response, _, err := r.send(w, &write{byTest: w.Manager == nil})
		return response, err
	}
	intent, changes := r.preview(w, sent)
	if changes && !intent.byTest && r.claim(intent) {
		return r.disturb(w, intent)
	}
	response, accepted, err := r.send(w, &intent)
	if accepted && changes {
		r.locked(func() { r.writes = append(r.writes, intent) })
	}
	return response, err
}

// send makes a write, and reports whether the API server has accepted it. It notes in intent what that has created.
func (r *run) send(w operator.Write, intent *write) (_ *http.Response, accepted bool, _ error) {
	response, err := w.Next.RoundTrip(w.HTTP)
	if err != nil || response.StatusCode != http.StatusCreated || w.Subresource != "" {
		return response, err == nil && response.StatusCode < http.StatusMultipleChoices, err
	}
	body, err := kube.ReadBody(response)
	if err != nil {
		return nil, false, err
	}
	// A review is not stored, and so has no UID.
	created := faults.Metadata(body)
	if created.UID == "" {
		return response, false, nil
	}
	intent.created = created.UID
	// The name may have been generated, or changed by a webhook.
	if created.Name != w.Name {
		w.Name = created.Name
		r.journal.noteCreated(objectOf(w.Request), intent.byTest)
	}
	if !intent.byTest {
		r.journal.noteChild(created.ObjectMeta)
	}
	return response, true, nil
}

func objectOf(request faults.Request) kube.Object {
	kind := kube.Kind{GroupVersionResource: request.GroupResource().WithVersion(request.Version), Namespaced: request.Namespace != ""}
	return kube.Named(kind, request.Namespace, request.Name)
}

// owns reports whether a write that is not the scenario's own is part of the run, and not another test's or a routine of the operator's.
func (r *run) owns(w operator.Write) bool {
	name := types.NamespacedName{Namespace: w.Namespace, Name: w.Name}
	var begun bool
	r.locked(func() { begun = r.begun })
	switch {
	case w.Manager == nil:
		ours := begun && (r.Test.Alone || r.journal.concerns(name))
		if !ours {
			r.locked(func() { r.others.Insert(name) })
		}
		return ours
	case !begun || !slices.Contains(r.operator.Managers(r.Test), w.Manager):
		return false
	case r.journal.inOwnNamespace(name):
		return true
	// A recorder names an Event after its object, and puts that of a cluster-scoped one into the default namespace.
	case w.IsEvent():
		about := w.Name[:max(0, strings.LastIndex(w.Name, "."))]
		return r.journal.concerns(types.NamespacedName{Name: about}) || r.journal.concerns(types.NamespacedName{Namespace: w.Namespace, Name: about})
	default:
		return r.covers(name) && (len(w.Callers) == 0 || slices.ContainsFunc(w.Callers, func(c operator.Caller) bool {
			return r.journal.concerns(c.NamespacedName) || r.covers(c.NamespacedName) && (!c.Routine || r.journal.concerns(name))
		}))
	}
}

// covers reports whether an object may be the test's.
func (r *run) covers(name types.NamespacedName) bool {
	var another bool
	r.locked(func() { another = r.others.Has(name) })
	return !another && r.Cluster.Namespaces().UsedBy(r.Test)(scope.Home(name.Namespace, name.Name))
}

// claim reports whether a write is the one to meet the fault. The run then waits until place or unclaim is done with it.
func (r *run) claim(w write) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.target == nil || r.claimed || w.step != r.step || !r.target.matches(r.masks, w, r.writes) {
		return false
	}
	r.claimed = true
	r.background.Add(1)
	return true
}

func (r *run) unclaim() {
	r.locked(func() { r.claimed = false })
	r.background.Done()
}
