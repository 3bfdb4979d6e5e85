package operator

import (
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/caller"
)

// reconcileFrame is in the name of the function that calls the operator's reconciler.
const reconcileFrame = "/internal/operator.(*Controller).Reconcile"

// Stack returns where an item's reconcile is now, or "" if it has ended.
func (i Item) Stack() string {
	for _, stack := range caller.Stacks() {
		if at := strings.Index(stack, reconcileFrame); at >= 0 && strings.HasPrefix(stack, "goroutine "+i.goroutine+" ") {
			return stack[:strings.LastIndexByte(stack[:at], '\n')]
		}
	}
	return ""
}

// Aftermath says what controller-runtime is still doing for the reconciles that had ended by a time,
// or returns "". Only its goroutines show that:
//
//   - A recorder passes its Events through several, may drop or merge them, and cannot be flushed.
//     But once none of those can run, and none is writing, no Event is on its way.
//   - A watch that a reconcile has added gets its handler in one, which ends once that has synced.
func (o *Operator) Aftermath(ended time.Time) string {
	now := time.Now()
	var flushed time.Time
	o.locked(func() { flushed = o.flushed })
	if !ended.After(flushed) {
		return ""
	}
	for _, stack := range caller.Stacks() {
		if carriesEvent(stack) {
			return "the operator is writing Events"
		}
		if strings.Contains(stack, "controller-runtime/pkg/internal/source.(*Kind[") {
			return "a controller is starting a watch"
		}
	}
	o.locked(func() { o.flushed = now })
	return ""
}

func carriesEvent(stack string) bool {
	has := func(text string) bool { return strings.Contains(stack, text) }
	if !has("client-go/tools/record.") && !has("client-go/tools/events.") && !has("pkg/watch.(*Broadcaster)") {
		return false
	}
	header, _, _ := strings.Cut(stack, "\n")
	waits := strings.Contains(header, "[chan receive") || strings.Contains(header, "[select")
	return !waits || has("recordToSink")
}
