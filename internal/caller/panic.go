package caller

import (
	"fmt"
	"runtime"
	"strings"
)

const mostFrames = 12

// PanicFrames returns the user's frames that led to a panic, back to the function whose name contains
// outermost. Call it from the deferred function.
func PanicFrames(outermost string) []string {
	const deferredFrames = 3
	callers := make([]uintptr, 100)
	frames := runtime.CallersFrames(callers[:runtime.Callers(deferredFrames, callers)])
	own := []string{}
	for frame, more := frames.Next(); more && len(own) < mostFrames && !strings.Contains(frame.Function, outermost); frame, more = frames.Next() {
		if !strings.HasPrefix(frame.Function, "runtime.") && !strings.HasPrefix(frame.Function, "sigs.k8s.io/controller-runtime/") {
			own = append(own, fmt.Sprintf("%s (%s:%d)", frame.Function, frame.File, frame.Line))
		}
	}
	return own
}
