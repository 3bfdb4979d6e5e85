package logging

import (
	"fmt"
	"io"

	"github.com/go-logr/logr"
)

// Lines returns a Logger for a terminal. Unless it is verbose, it shows only errors and warnings.
func Lines(out io.Writer, verbose bool) *Logger {
	l := To(logr.New(LineSink{Out: out, Verbose: verbose}), out)
	l.oneDestination = true
	return l
}

// A LineSink writes each message with a single Write.
type LineSink struct {
	Out     io.Writer
	Verbose bool
}

// Init implements logr.LogSink.
func (LineSink) Init(logr.RuntimeInfo) {}

// Enabled implements logr.LogSink.
func (s LineSink) Enabled(int) bool { return s.Verbose }

// Info implements logr.LogSink. It omits the keys "object" and "reason", whose values
// read well without them.
func (s LineSink) Info(_ int, message string, keysAndValues ...any) {
	for i := 0; i+1 < len(keysAndValues); i += 2 {
		if key := keysAndValues[i]; key == "object" || key == "reason" {
			message += fmt.Sprintf(": %v", keysAndValues[i+1])
		} else {
			message += fmt.Sprintf("; %v: %v", key, keysAndValues[i+1])
		}
	}
	fmt.Fprintf(s.Out, "kcmenv: %s\n", message)
}

// Error implements logr.LogSink.
func (s LineSink) Error(err error, message string, _ ...any) {
	fmt.Fprintf(s.Out, "kcmenv: %s: %v\n", message, err)
}

// WithValues implements logr.LogSink.
func (s LineSink) WithValues(...any) logr.LogSink { return s }

// WithName implements logr.LogSink.
func (s LineSink) WithName(string) logr.LogSink { return s }
