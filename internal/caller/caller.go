// Package caller tells, from a goroutine's stack, whether it works for a test or for the operator.
// Both usually share one config, so nothing in their requests shows that.
package caller

import (
	"runtime"
	"slices"
	"strconv"
	"strings"
)

const deepestFrame = 256

// These begin the names of functions.
var (
	// controllerLoops run controller-runtime's workers, and client-go's workers, informers and leader election.
	controllerLoops = []string{"sigs.k8s.io/controller-runtime/pkg/internal/controller.", "k8s.io/apimachinery/pkg/util/wait.BackoffUntil"}
	pollLoops       = []string{"github.com/onsi/gomega/", "k8s.io/apimachinery/pkg/util/wait.Poll"}
)

// A Test says where in a test a call comes from. Its fields are letters and digits.
type Test struct {
	// Goroutine differs between Go tests, and between Ginkgo nodes.
	Goroutine string
	// Wait stands for the line that called Eventually or the like, if there is one.
	Wait string
}

// Identify describes the calling goroutine, or reports false if that is a controller's. One
// that a reconciler has started looks like a test's, and so does a test that calls Reconcile itself.
func Identify() (_ Test, isTest bool) {
	var counters [deepestFrame]uintptr
	var outside uint64
	wait := ""
	for _, counter := range slices.Backward(counters[:runtime.Callers(0, counters[:])]) {
		name := runtime.FuncForPC(counter - 1).Name()
		begins := func(prefix string) bool { return strings.HasPrefix(name, prefix) }
		if slices.ContainsFunc(controllerLoops, begins) {
			return Test{}, false
		}
		if wait == "" && slices.ContainsFunc(pollLoops, begins) {
			wait = strconv.FormatUint(outside, 36)
		}
		outside = 31*outside + uint64(counter)
	}
	return Test{Goroutine: Goroutine(), Wait: wait}, true
}
