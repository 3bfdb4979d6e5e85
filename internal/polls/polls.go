// Package polls learns from the audit log what tests ask for, and so what they are waiting for.
package polls

import (
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/labels"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/recent"
)

const (
	// longestPause is how far apart two reads of one Poll may be.
	longestPause = 3 * time.Second
	// StallTime is how long a Poll must find nothing new to count as stalled. It lies between
	// Gomega's defaults, which are 0.1 s for Consistently and 1 s for Eventually.
	StallTime  = 600 * time.Millisecond
	stallReads = 4
	// LongTime is longer than most waits that succeed. Some operators never stop writing, and some
	// polls are slow, so a Poll of this length counts as stalled whenever a read finds nothing new.
	LongTime  = 2500 * time.Millisecond
	longReads = 3
)

// A Poll is a series of reads of one object, or of one kind. It may be a single read.
type Poll struct {
	audit.Ref
	// Test and Selector are those of the last read. Test is the zero value if that was not marked.
	caller.Test
	Selector    string
	Began, Last time.Time

	reads int
	// sameReads counts the latest reads that have all found the same, the first of them at sameSince.
	sameReads int
	sameSince time.Time
	// changed is set if there has been a write since the last read.
	changed bool
}

// Stalled reports whether the Poll has been getting nowhere. If it ends like that, it has timed out,
// unless its purpose was to see that nothing changes.
func (p Poll) Stalled() bool {
	return p.sameReads >= stallReads && p.Last.Sub(p.sameSince) >= StallTime ||
		p.sameReads > 1 && p.reads >= longReads && p.Last.Sub(p.Began) >= LongTime
}

// Selects returns what matches the labels of the objects that the Poll's reads would return.
func (p Poll) Selects() labels.Selector {
	selector, err := labels.Parse(p.Selector)
	if err != nil {
		return labels.Nothing()
	}
	return selector
}

// Recent reports whether the Poll may still be going on, or has only just ended.
func (p Poll) Recent() bool { return time.Since(p.Last) < longestPause }

// A Tracker follows the reads of every client but the control plane and, where it can be told apart, the operator.
type Tracker struct {
	mu    sync.Mutex
	polls recent.Map[audit.Ref, *Poll]
	// deleted is when a test last tried to delete something in each namespace.
	deleted  recent.Map[string, time.Time]
	listener func(Poll)
}

// NewTracker returns a Tracker that observes log from now on.
func NewTracker(log *audit.Log) *Tracker {
	t := &Tracker{listener: func(Poll) {}}
	log.Subscribe(t)
	return t
}

// Listen has listener called after each read, under the same rules as an audit.Observer.
func (t *Tracker) Listen(listener func(Poll)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.listener = listener
}

// Observe implements audit.Observer.
func (t *Tracker) Observe(e *audit.Event) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e.Deletes() && e.ByTest() {
		t.deleted.Put(e.ObjectRef.Home(), e.RequestReceivedTimestamp)
	}
	if IsRead(e) {
		t.noteRead(e)
	} else if e.Changes() {
		t.noteChange(e)
	}
}

// Break implements audit.Observer. A gap only makes a Poll seem shorter.
func (*Tracker) Break(error) {}

// IsRead reports whether an event is a read of a test's. An informer's list and leader election are not.
func IsRead(e *audit.Event) bool {
	routine := strings.Contains(e.RequestURI, "resourceVersion=") || e.ObjectRef.Is("leases.coordination.k8s.io")
	return (e.Verb == "get" || e.Verb == "list") && e.ObjectRef.Resource != "" && e.ByTest() && !routine
}

func (t *Tracker) noteRead(e *audit.Event) {
	ref, at, test := e.ObjectRef.Whole(), e.StageTimestamp, e.Test()
	p, known := t.polls.Get(ref)
	// A tear-down often waits for the very thing that the test has given up on. That is no answer to the test's Poll.
	deleted, _ := t.deleted.Get(ref.Home())
	tornDown := known && p.Stalled() && deleted.After(p.Last) && !deleted.After(e.RequestReceivedTimestamp)
	if !known || tornDown || p.Wait != test.Wait || at.Sub(p.Last) > longestPause {
		p = &Poll{Ref: ref, Began: at, changed: true}
	}
	if p.changed {
		p.sameReads, p.sameSince, p.changed = 0, at, false
	}
	p.reads++
	p.sameReads++
	p.Last, p.Test, p.Selector = at, test, selectorOf(e)
	t.polls.Put(ref, p)
	t.listener(*p)
}

func selectorOf(e *audit.Event) string {
	_, query, _ := strings.Cut(e.RequestURI, "?")
	values, _ := url.ParseQuery(query) // The API server ignores a malformed parameter too.
	return values.Get("labelSelector")
}

func (t *Tracker) noteChange(e *audit.Event) {
	for _, ref := range e.ObjectRef.Readers() {
		p, known := t.polls.Get(ref)
		if !known {
			continue
		}
		p.changed = true
		// A read can see a write before that is logged.
		if e.RequestReceivedTimestamp.Before(p.Last) {
			p.sameReads, p.sameSince = 1, p.Last
			t.listener(*p)
		}
	}
}

// Of returns the latest Poll of an object or a kind, or the zero value.
func (t *Tracker) Of(ref audit.Ref) Poll {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p, known := t.polls.Get(ref.Whole()); known {
		return *p
	}
	return Poll{}
}

// ReadSince reports whether a test has read an object since a time, or listed its kind in its namespace.
func (t *Tracker) ReadSince(object audit.Ref, since time.Time) bool {
	return t.Of(object).Last.After(since) || object.Namespace != "" && t.Of(object.Collection()).Last.After(since)
}

// Awaited returns what a test is waiting for, or has just given up on: the last of the reads that
// belongs accepts, and after it any Poll that has stalled beside that one.
func (t *Tracker) Awaited(belongs func(Poll) bool) []Poll {
	var found []Poll
	t.mu.Lock()
	for _, p := range t.polls.Values() {
		if p.Recent() {
			found = append(found, *p)
		}
	}
	t.mu.Unlock()
	found = slices.DeleteFunc(found, func(p Poll) bool { return !belongs(p) })
	if len(found) == 0 {
		return nil
	}
	slices.SortFunc(found, func(a, b Poll) int { return b.Last.Compare(a.Last) })
	last := found[0]
	return slices.DeleteFunc(found, func(p Poll) bool { return p != last && (!p.Stalled() || p.Last.Before(last.Began)) })
}
