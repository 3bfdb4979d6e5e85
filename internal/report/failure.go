package report

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/caller"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

// A Failure makes the report on a test. A test's cleanup comes after its own tear-down, which removes
// the evidence and causes trouble of its own. So the report is gathered when the test first uses the
// cluster after it has failed, before that request is sent. A Go test can go on from there and fail for
// another reason, so it is gathered once more when the test ends.
type Failure struct {
	Window
	limit  func() (context.Context, context.CancelFunc)
	unhook func()

	// taken is nil until the failure has been seen.
	taken atomic.Pointer[snapshot]
}

type snapshot struct {
	found Report
	// final is set if the test could only tear down from then on.
	final bool
}

// AwaitFailure must be called on the test's goroutine, and so is failed. limit bounds the gathering.
func (w Window) AwaitFailure(failed func() bool, limit func() (context.Context, context.CancelFunc)) *Failure {
	f := &Failure{Window: w, limit: limit}
	f.unhook = w.Hooks.Add(func(stage caller.Stage) {
		if stage == caller.Panicking || failed() {
			f.take(stage != caller.Running)
		} else {
			f.taken.Store(nil) // A window can last for several specs, and the one that failed has ended.
		}
	})
	return f
}

func (f *Failure) take(final bool) Report {
	first := f.taken.Load()
	if first != nil && (first.final || !final) {
		return first.found
	}
	ctx, cancel := f.limit()
	defer cancel()
	found := f.gather(ctx)
	if first != nil {
		found = slices.Concat(first.found, found.newSince(first.found).with(Afterwards))
	}
	f.taken.Store(&snapshot{found: found, final: final})
	return found
}

// newSince leaves out what is routine, and the objects that an earlier report has described already.
func (r Report) newSince(earlier Report) Report {
	described := sets.New[subject]()
	for _, e := range earlier {
		described.Insert(e.subject())
	}
	return slices.DeleteFunc(slices.Clone(r), func(e Entry) bool {
		return e.Topic == Deleted || e.Topic == Waiting || described.Has(e.subject())
	})
}

// A subject is what an entry is about, whatever it says of it.
type subject struct {
	topic Topic
	name  string
}

func (e Entry) subject() subject {
	name, _, _ := strings.Cut(e.identity(), ": ")
	return subject{topic: e.Topic, name: name}
}

// Close stops waiting for the failure.
func (f *Failure) Close() { f.unhook() }

// ClusterGone keeps the report from being gathered again, and reports whether it has been gathered at all.
func (f *Failure) ClusterGone() (gathered bool) {
	taken := f.taken.Load()
	if taken != nil {
		f.taken.Store(&snapshot{found: taken.found, final: true})
	}
	return taken != nil
}

// Report returns what had happened when the test failed, or "" if all of it has already been
// reported. current is the test that the report is printed for.
func (f *Failure) Report(current scope.Test) string { return f.print(f.take(true), current) }
