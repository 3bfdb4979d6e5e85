package caller

import (
	"runtime"
	"strings"
)

// Goroutine returns the number of the calling one.
func Goroutine() string {
	var header [32]byte
	return goroutineOf(string(header[:runtime.Stack(header[:], false)]))
}

// goroutineOf returns the number in a stack that begins with "goroutine 7 [running]:".
func goroutineOf(stack string) string {
	number, _, _ := strings.Cut(strings.TrimPrefix(stack, "goroutine "), " ")
	return number
}

// Stacks returns the stack of every goroutine at one instant.
func Stacks() []string {
	for size := 1 << 19; ; size *= 4 {
		dump := make([]byte, size)
		if n := runtime.Stack(dump, true); n < size {
			return strings.Split(string(dump[:n]), "\n\n")
		}
	}
}

// Within reports whether the calling goroutine is a given one, or descends from it by way of some that
// are still running. A manager's goroutines are the operator's, whoever has started it.
func Within(ancestor string) bool {
	goroutine := Goroutine()
	if goroutine == ancestor {
		return true
	}
	stacks := map[string]string{}
	for _, stack := range Stacks() {
		stacks[goroutineOf(stack)] = stack
	}
	for goroutine != ancestor {
		_, creation, known := strings.Cut(stacks[goroutine], " in goroutine ")
		if !known || strings.Contains(stacks[goroutine], "controller-runtime/pkg/manager.") {
			return false
		}
		goroutine, _, _ = strings.Cut(creation, "\n")
	}
	return true
}
