package report

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/polls"
	"github.com/kcmenv/envtest-kcm/internal/recent"
)

// A Feed reports on a cluster whose tests it knows nothing of, not even when one begins or fails. The
// evidence is what their requests show: one that fails, or a poll that stalls and is never answered.
// While a poll is stalled, the Feed looks at what it waits for, because the test's tear-down comes next.
type Feed struct {
	builder *Builder
	send    func(key string, found Report)

	mu sync.Mutex
	// pending has the latest state of each long poll that has not been dealt with.
	pending map[string]polls.Poll
	// deleted holds the namespaces that tests have deleted since the last CatchUp.
	deleted []string
	// looks is used only by CatchUp.
	looks recent.Map[string, look]
}

// A look is what was found for a poll. The next is due when the poll has lasted twice as long.
type look struct {
	found Report
	due   time.Time
	sent  bool
}

// Feed passes findings to send as they are made. They replace those sent with the same key before.
func (b *Builder) Feed(send func(key string, found Report)) *Feed {
	f := &Feed{builder: b, send: send, pending: map[string]polls.Poll{}}
	b.Record.Listen(f.noteAction)
	b.Record.Polls().Listen(f.notePoll)
	b.Log.Subscribe(f)
	return f
}

// Observe implements audit.Observer.
func (f *Feed) Observe(e *audit.Event) {
	if e.Deletes() && e.Changes() && e.ByTest() && e.ObjectRef.Is("namespaces") && e.ObjectRef.Name != "" {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.deleted = append(f.deleted, e.ObjectRef.Name)
	}
}

// Break implements audit.Observer. Conclude reports a gap.
func (*Feed) Break(error) {}

func (f *Feed) noteAction(action deletions.Action) {
	key, miss := fmt.Sprint("action ", action.ID), action.Miss
	found := f.builder.neverStarted(action)
	if miss.Verb == "" {
		f.send(key, append(found, actionEntry(action, "", NoEvidence)))
		return
	}
	evidence := FailedWrite
	if !miss.IsWrite() || miss.Verb == "delete" {
		evidence = NotFound
	} else if action.Verb == deletions.FinalizerRemoved && miss.NotFound && miss.Subresource == "" {
		evidence = Hurt // Only a helper that strips the finalizer writes to such an object.
	}
	// Each verb has its own key, so that a tear-down's delete does not replace the read that failed the test.
	f.send(key, found)
	f.send(key+miss.Verb, Report{actionEntry(action, miss.String(), evidence)})
}

func (f *Feed) notePoll(p polls.Poll) {
	if p.Last.Sub(p.Began) < polls.StallTime {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending[fmt.Sprint("poll ", p.Ref, p.Began)] = p
}

// CatchUp looks into the polls that have stalled, and the namespaces that have been deleted.
// It must be called often, and from one goroutine.
func (f *Feed) CatchUp(ctx context.Context) {
	f.mu.Lock()
	pending, deleted := f.pending, f.deleted
	f.pending, f.deleted = map[string]polls.Poll{}, nil
	f.mu.Unlock()
	for _, namespace := range deleted {
		f.send(fmt.Sprint("namespace ", namespace, time.Now()), f.builder.leftUnready(ctx, namespace))
	}
	for key, p := range pending {
		last, _ := f.looks.Get(key)
		switch {
		case !p.Stalled() && last.sent:
			// The answer may have been the next test's, and what the garbage collector did stays true.
			f.send(key, slices.DeleteFunc(last.found.with(Nearby), func(e Entry) bool { return e.Topic != Missed }))
		case p.Stalled() && !p.Last.Before(last.due):
			last.due = p.Last.Add(p.Last.Sub(p.Began))
			// A look that was cut short must not replace a whole one.
			if found := f.builder.whyStalled(ctx, p); ctx.Err() == nil {
				last.found = found
			}
			f.send(key, last.found)
		case p.Stalled() && !last.sent:
			f.send(key, last.found)
		}
		last.sent = p.Stalled()
		f.looks.Put(key, last)
	}
}

// Conclude sends the state that the cluster is left in.
func (f *Feed) Conclude(ctx context.Context) {
	b := f.builder
	b.Record.CatchUp()
	f.CatchUp(ctx)
	// A cluster that cannot be read has died, which is reported by itself.
	found, _ := b.Survey(ctx, "", Summary)
	for _, denial := range b.Denials.Since(time.Time{}) {
		if !found.mentions(denial.String()) {
			found = append(found, Entry{Topic: Refused, Text: denial.String(), Cause: fmt.Sprintln(denial.Verb, denial.Group, denial.Resource, denial.Subresource)})
		}
	}
	f.send(fmt.Sprint("end ", time.Now()), append(found, b.gaps(ctx)...))
}

// whyStalled returns what may be why a poll has stalled.
func (b *Builder) whyStalled(ctx context.Context, p polls.Poll) (r Report) {
	var distant Report
	for _, suspect := range b.Record.Suspects(p) {
		if suspect.Fresh {
			r = append(r, actionEntry(suspect.Action, suspect.Symptom, Hurt))
		} else {
			distant = append(distant, actionEntry(suspect.Action, suspect.Symptom, Nearby))
		}
	}
	listing, _ := b.list(ctx, p.Namespace) // Without it, there is only less to say.
	wanted, others := splitAwaited(listing.Objects, []polls.Poll{p})
	r = append(r, state(ctx, b.Cluster, wanted, Summary).with(Hurt)...)
	warnings := b.warnings(ctx, []string{p.Namespace}, func(corev1.Event) bool { return true }, listing.Objects, kube.UIDs(wanted))
	r = append(r, slices.DeleteFunc(slices.Clone(warnings), func(e Entry) bool { return e.Evidence != Hurt })...)
	if len(r) > 0 || p.Namespace == "" {
		return append(r, distant...)
	}
	return slices.Concat(distant, background(ctx, b.Cluster, others, Summary), warnings).with(Nearby)
}

// leftUnready returns what is not ready in a namespace that a test has just deleted, in case it failed
// without a poll. Most tests end like that, so it lists only the few kinds that have to do with pods.
func (b *Builder) leftUnready(ctx context.Context, namespace string) Report {
	since := time.Now().Add(-lastMoment)
	api, err := b.Client.Discover(ctx)
	if err != nil {
		return nil
	}
	kinds := slices.DeleteFunc(slices.Clone(api.Kinds), func(kind kube.Kind) bool {
		return !kind.IsWorkload() && !kind.Is("pods") && !kind.Is("persistentvolumeclaims")
	})
	read, others := splitFamily(b.Client.List(ctx, kinds, namespace).Objects, func(o kube.Object) bool {
		return b.Record.Polls().ReadSince(audit.RefOf(o), since)
	})
	return slices.Concat(objectEntries(Unready, b.Unready(ctx, read)...).with(Nearby), objectEntries(Unready, b.Unready(ctx, others)...))
}
