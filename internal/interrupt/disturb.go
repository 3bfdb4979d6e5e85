package interrupt

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/settle"
)

// settleDelay is how long a scenario is left to settle after a fault, before that is done for it.
const settleDelay = time.Second

var (
	errRefused   = errors.New("kcmtest.Interrupt has refused this write")
	errModified  = errors.New("the object has been modified; please apply your changes to the latest version and try again")
	errLostReply = errors.New("kcmtest.Interrupt has lost the reply")
)

// disturb has the operator meet the fault at a write. If the write fails by itself, the next one gets the fault.
func (r *run) disturb(w operator.Write, intent write) (*http.Response, error) {
	switch r.target.fault {
	case serverError:
		r.place(intent, func() {})
		return faults.Fail(w.HTTP, apierrors.NewInternalError(errRefused))
	case conflict:
		// A real conflict is followed by an event, and an operator may rely on that. If a webhook forbids
		// the nudge, the operator gets what the event would most likely have given it.
		if r.client.Nudge(w.HTTP.Context(), objectOf(w.Request)) != nil {
			repeat(w.Callers)
		}
		r.place(intent, func() {})
		return faults.Fail(w.HTTP, apierrors.NewConflict(w.GroupResource(), w.Name, errModified))
	case staleCache:
		// The event can arrive before the response does.
		r.hold(func(schema.GroupResource) bool { return true })
	}

	response, accepted, err := r.send(w, &intent)
	switch {
	case !accepted:
		r.hold(nil)
		r.unclaim()
		return response, err
	case r.target.fault == staleCache:
		r.place(intent, func() { r.lag(w) })
		return response, nil
	case r.target.fault == crash:
		w.Manager.Crash()
		r.place(intent, func() { r.revive(w.Manager) })
	default:
		r.place(intent, func() {})
	}
	_ = response.Body.Close()
	return nil, errLostReply
}

// place notes that the operator has met the fault, and sees the rest of it through in the background.
func (r *run) place(intent write, finish func()) {
	intent.faulted = true
	r.locked(func() { r.placed, r.writes = true, append(r.writes, intent) })
	go func() {
		defer r.background.Done()
		finish()
		// A scenario that polls never settles, and would time out on a repair that waits for a timer.
		if !kube.Sleep(r.playing, settleDelay) || r.isRepaired() {
			return
		}
		if err := r.await(settle.Subject.Settle); r.playing.Err() == nil {
			r.failOperator(err)
		}
	}()
}

func (r *run) isRepaired() (over bool) {
	r.locked(func() { over = r.repaired || r.trouble != nil })
	return over
}

func (r *run) revive(m *operator.Manager) {
	r.serving.Lock()
	defer r.serving.Unlock()
	if err := m.Restart(); err != nil {
		r.failOperator(fmt.Errorf("the operator does not start again: %w", err))
	}
}

// lag runs the writer's reconcile twice more without the write: first with every cache as it was, and then
// with only that of the write's kind. Each shows bugs that the other hides.
func (r *run) lag(w operator.Write) {
	defer r.hold(nil)
	if !r.awaitHeld(repeat(w.Callers)) {
		return
	}
	r.hold(func(resource schema.GroupResource) bool { return resource == w.GroupResource() })
	// The other controllers meet the stale cache too, in whatever the rest leads them to do.
	if r.awaitHeld(r.drained) && r.awaitHeld(repeat(w.Callers)) {
		r.awaitHeld(r.drained)
	}
}

func (r *run) hold(kinds func(schema.GroupResource) bool) {
	for _, m := range r.operator.Managers(r.Test) {
		m.Hold(kinds)
	}
}

// drained reports whether the operator has dealt with every event that is not held.
func (r *run) drained() bool {
	managers, covers := r.operator.Managers(r.Test), r.subject().Covers
	return r.operator.LaggingUnheld(r.playing, managers, covers) == "" &&
		!slices.ContainsFunc(r.operator.Items(managers, covers), func(item operator.Item) bool { return item.Queue.Prompted })
}

func repeat(callers []operator.Caller) (done func() bool) {
	var all []func() bool
	for _, c := range callers {
		all = append(all, c.Repeat())
	}
	return func() bool { return !slices.ContainsFunc(all, func(done func() bool) bool { return !done() }) }
}

// awaitHeld gives up in the end, because the operator may rightly be waiting for its cache. It counts
// pauses and does not read the clock, which goes on while a debugger stops the process.
func (r *run) awaitHeld(done func() bool) bool {
	patience := time.Second + 3*r.slowest
	for waited := time.Duration(0); !done(); {
		pause := kube.PauseAfter(waited)
		waited += pause
		if waited > patience || !kube.Sleep(r.playing, pause) {
			return false
		}
	}
	return true
}
