package operator

import (
	"fmt"
	"runtime"
	"strings"
	"time"
)

const (
	mostFrames = 12
	// reconcileFrame is in the name of the function that calls the operator's reconciler.
	reconcileFrame = "/internal/operator.(*Controller).Reconcile"
)

// currentGoroutine returns how this goroutine's stack begins in a dump, such as "goroutine 7 ".
func currentGoroutine() string {
	var header [32]byte
	id, _, _ := strings.Cut(string(header[:runtime.Stack(header[:], false)]), "[")
	return id
}

// allStacks returns the stack of every goroutine at one instant.
func allStacks() []string {
	for size := 1 << 19; ; size *= 4 {
		dump := make([]byte, size)
		if n := runtime.Stack(dump, true); n < size {
			return strings.Split(string(dump[:n]), "\n\n")
		}
	}
}

// panicFrames returns the operator's frames that led to a panic. Call it from the deferred function.
func panicFrames() []string {
	const deferredFrames = 3
	callers := make([]uintptr, 100)
	frames := runtime.CallersFrames(callers[:runtime.Callers(deferredFrames, callers)])
	own := []string{}
	for frame, more := frames.Next(); more && len(own) < mostFrames && !strings.Contains(frame.Function, reconcileFrame); frame, more = frames.Next() {
		if !strings.HasPrefix(frame.Function, "runtime.") && !strings.HasPrefix(frame.Function, "sigs.k8s.io/controller-runtime/") {
			own = append(own, fmt.Sprintf("%s (%s:%d)", frame.Function, frame.File, frame.Line))
		}
	}
	return own
}

// Stack returns where an item's reconcile is now, or "" if it has ended.
func (i Item) Stack() string {
	for _, stack := range allStacks() {
		if at := strings.Index(stack, reconcileFrame); at >= 0 && strings.HasPrefix(stack, i.goroutine) {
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
	for _, stack := range allStacks() {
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
