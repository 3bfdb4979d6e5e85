// Package logging writes kcmenv's messages to controller-runtime's logger.
package logging

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/go-logr/logr"
	logf "sigs.k8s.io/controller-runtime/pkg/log"
)

// A Logger wraps a logr.Logger, and recovers if that panics. A logger that belongs to a test panics
// once the test has ended. Plain envtest would not have written to it then, so kcmenv's messages
// must not fail the suite.
type Logger struct {
	to     logr.Logger
	stderr io.Writer
	// oneDestination is set if to and stderr write to the same place.
	oneDestination bool
	broken         sync.Once
	warned         sync.Map

	mu     sync.Mutex
	errors []loggedError
}

type loggedError struct {
	err error
	at  time.Time
}

// New returns a Logger that writes to controller-runtime's.
func New() *Logger { return To(logf.Log.WithName("kcmenv"), os.Stderr) }

// To returns a Logger that writes to the given destinations.
func To(logger logr.Logger, stderr io.Writer) *Logger { return &Logger{to: logger, stderr: stderr} }

// Stderr returns where messages for a person go.
func (l *Logger) Stderr() io.Writer { return l.stderr }

// Info logs a message. The details are alternating keys and values.
func (l *Logger) Info(message string, details ...string) {
	defer l.survive()
	keysAndValues := make([]any, len(details))
	for i, detail := range details {
		keysAndValues[i] = detail
	}
	l.to.Info(message, keysAndValues...)
}

// Error logs a failure, and keeps it so that it can be reported if a test then fails.
func (l *Logger) Error(err error, message string) {
	l.mu.Lock()
	l.errors = append(l.errors, loggedError{err: fmt.Errorf("%s: %w", message, err), at: time.Now()})
	l.mu.Unlock()
	defer l.survive()
	l.to.Error(err, message)
}

// ErrorsSince returns the failures since a time, oldest first.
func (l *Logger) ErrorsSince(since time.Time) (errs []error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, logged := range l.errors {
		if logged.at.After(since) {
			errs = append(errs, logged.err)
		}
	}
	return errs
}

// Warn logs a message and also writes it to standard error, because many suites set no logger. A
// repeated message is dropped.
func (l *Logger) Warn(reason error, message string) {
	if _, repeated := l.warned.LoadOrStore(message, true); repeated {
		return
	}
	if !l.oneDestination {
		l.Info(message, "reason", reason.Error())
	}
	fmt.Fprintf(l.stderr, "kcmenv: %s: %v\n", message, reason)
}

func (l *Logger) survive() {
	if recover() != nil {
		l.broken.Do(func() {
			fmt.Fprintln(l.stderr, "kcmenv: the logger given to SetLogger has failed, so messages are lost. "+
				"A logger from testr.New(t) works only until that test ends; set one that lasts, in TestMain")
		})
	}
}
