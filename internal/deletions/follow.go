package deletions

import (
	"context"
	"strings"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/polls"
)

// followPause is how often the audit log is read, and so how soon a controller's action is logged.
const followPause = 25 * time.Millisecond

// Follow reads the audit log in the background until stop is called, so that the controllers'
// actions are logged as they happen. It asks find about owners that the log does not account for.
func (r *Record) Follow(find OwnerFinder) (stop func()) {
	lifetime, end := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Add(2)
	go func() {
		defer running.Done()
		r.searchOwners(lifetime, find)
	}()
	go func() {
		defer running.Done()
		for kube.Sleep(lifetime, followPause) {
			r.tidy(false)
		}
	}()
	return func() {
		end()
		running.Wait()
		r.tidy(true)
	}
}

// tidy does the work that no event triggers. If last is set, it leaves nothing for later.
func (r *Record) tidy(last bool) {
	defer r.current()()
	for last && len(r.owners.inquiries) > 0 {
		r.concludeFirstInquiry()
	}
	r.explainMisses()
	r.summarize(last)
}

// Observe implements audit.Observer.
func (r *Record) Observe(e *audit.Event) {
	if isRoutineWrite(e) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.history.observe(e)
	if e.Begins() {
		if mayRemove(e) {
			r.removing[e.AuditID] = e.ObjectRef
		}
		return
	}
	delete(r.removing, e.AuditID)
	if e.Changes() {
		r.noteChange(e)
	}
	r.observeAction(e)
	if e.User.Username == kube.CollectorUser && e.Changes() {
		r.noteEarlyReads(e)
	}
	if e.ObjectRef.Is("pods") && strings.Contains(e.ResponseStatus.Message, "no preferred addresses found") {
		r.explainNoKubelet(e.ObjectRef)
	}
	if m, missed := missOf(e); missed {
		r.misses = append(r.misses, m)
	}
	// Explain misses now, from what had happened at the time, before later events are handled.
	r.explainMisses()
	if polls.IsRead(e) {
		r.explainPoll(r.polls.Of(e.ObjectRef))
	}
}

// Break implements audit.Observer.
func (r *Record) Break(lost error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(r.removing)
	clear(r.history.deleting)
	if lost != nil && r.incomplete == nil {
		r.incomplete = lost
		r.logger.Warn(lost, "some of the controllers' actions and RBAC's denials go unrecorded")
	}
}

// isRoutineWrite reports whether the event is a write by the API server, the scheduler or
// kcmenv, which says nothing of any deletion.
func isRoutineWrite(e *audit.Event) bool {
	user := e.User.Username
	return e.Writes() && e.ObjectRef.Subresource != "finalize" && (user == kube.APIServerUser || user == kube.OwnUser || user == kube.SchedulerUser)
}

// mayRemove reports whether a request may lead to an action that explains a missing object.
func mayRemove(e *audit.Event) bool {
	_, announced := announcement(e)
	return announced || e.ByController() && (e.Deletes() || e.Verb == "update" || e.Verb == "patch") && e.ObjectRef.Subresource == ""
}
