// Package audit follows the API server's audit log, and hands each [Event] to the observers that
// know what it means. It also tells them when events are missing, so that they never take not
// seeing something for its not having happened.
package audit

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const pingPatience = 2 * time.Second

// writeFailed begins what the API server says, in its own log, of an event that it could not write.
const writeFailed = "Error in audit plugin"

var (
	errUnwritten = errors.New("the API server could not write all of its audit log; " +
		"make room in the temporary folder or set TMPDIR to another, leave its audit flags as they are, " +
		"and delete no more than 100 MB of objects in one request")
	errOvertaken = errors.New("part of the API server's audit log was rotated away before it was read, " +
		"as happens if this process is suspended while the cluster is busy")
)

// An Observer is called with the Log's lock held. So it must make no request, and not call the Log.
type Observer interface {
	Observe(*Event)
	// Break says that the events from here on do not follow from those before: a request that has
	// begun may never be seen to end. lost is why events are missing, or nil if the API server has
	// only been restarted.
	Break(lost error)
}

// Paths are the files that a Log follows.
type Paths struct {
	// Events is written by the API server under [Policy]. ServerLog is that process's output.
	Events, ServerLog string
}

// A Log follows an audit log, or stands for one that a cluster does not have.
type Log struct {
	paths Paths
	// off is why there is no audit log, if there is none.
	off error

	mu                sync.Mutex
	events, serverLog *file
	observers         []Observer
	// pings counts the requests from Check that have appeared in the log, and gaps the places
	// where events are missing. lost is the reason for the first.
	pings, gaps int
	lost        error
	// silent is set while the last Check's request has not appeared.
	silent bool
}

// Open returns a Log that follows the files, which it creates if necessary.
func Open(paths Paths) (*Log, error) {
	events, err := createFile(paths.Events)
	if err != nil {
		return nil, err
	}
	serverLog, err := createFile(paths.ServerLog)
	if err != nil {
		return nil, errors.Join(err, events.open.Close())
	}
	return &Log{paths: paths, events: events, serverLog: serverLog}, nil
}

// Absent returns a Log that has no events, and gives reason as the error of every Check.
func Absent(reason error) *Log { return &Log{off: reason} }

// Off returns the reason that was given to Absent, or nil.
func (l *Log) Off() error { return l.off }

// Paths returns what was given to Open.
func (l *Log) Paths() Paths { return l.paths }

// Subscribe adds an observer of the events that have not been read yet.
func (l *Log) Subscribe(observer Observer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.observers = append(l.observers, observer)
}

// withFiles calls do with the lock held, unless there are no files.
func (l *Log) withFiles(do func() error) error {
	if l.off != nil {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return do()
}

// SkipPast skips the events written so far, which belong to earlier users of the cluster.
func (l *Log) SkipPast() error {
	return l.withFiles(func() error { return errors.Join(l.events.skip(), l.serverLog.skip()) })
}

// Close stops following the files.
func (l *Log) Close() error {
	return l.withFiles(func() error { return errors.Join(l.events.open.Close(), l.serverLog.open.Close()) })
}

// Sync hands the new events to the observers. The API server writes a request's event before it
// ends the response, so they include every request that has returned. Check reports a failure.
func (l *Log) Sync() { _ = l.withFiles(l.read) }

// Restarted tells the observers that the API server has ended, without events for its
// unfinished requests. It may come back with different data.
func (l *Log) Restarted() {
	l.Sync()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, observer := range l.observers {
		observer.Break(nil)
	}
}

func (l *Log) read() error {
	eventsErr := l.events.read(l.handOut, func() { l.lose(errOvertaken) })
	serverLogErr := l.serverLog.drain(func(line []byte) {
		if bytes.Contains(line, []byte(writeFailed)) {
			l.lose(errUnwritten)
		}
	})
	if err := errors.Join(eventsErr, serverLogErr); err != nil {
		return fmt.Errorf("read the audit log: %w", err)
	}
	return nil
}

func (l *Log) handOut(line []byte) {
	e, err := decodeEvent(line)
	// A write that a full disk cut short leaves half a line, which runs into the next.
	if err != nil {
		l.lose(errUnwritten)
		return
	}
	if e.UserAgent == kube.UserAgent && strings.HasPrefix(e.RequestURI, kube.PingPath) {
		l.pings++
		l.silent = false
	}
	for _, observer := range l.observers {
		observer.Observe(e)
	}
}

func (l *Log) lose(reason error) {
	l.gaps++
	if l.lost == nil {
		l.lost = reason
	}
	for _, observer := range l.observers {
		observer.Break(reason)
	}
}

// Lost returns why events have been missing at some time, or nil. Call Check first.
func (l *Log) Lost() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lost
}

// A Pinger makes the request whose event Check looks for. It is a *kube.Client.
type Pinger interface {
	Responds(ctx context.Context, limit time.Duration) bool
}

// progress is how far a Log had got at one moment.
type progress struct {
	pings, gaps      int
	silent, halfLine bool
}

func (l *Log) look() (progress, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.read()
	return progress{pings: l.pings, gaps: l.gaps, silent: l.silent, halfLine: len(l.events.partial) > 0}, err
}

// Check returns an error unless the log works now. The observers have then been given every event
// so far, or been told of the gap. The API server keeps serving when it cannot write the log, so
// Check makes a request and waits for its event to appear.
func (l *Log) Check(ctx context.Context, server Pinger) error {
	if l.off != nil {
		return l.off
	}
	before, _ := l.look() // The next look fails too.
	answered := server.Responds(ctx, pingPatience)
	patient, cancel := context.WithTimeout(ctx, pingPatience)
	defer cancel()
	err := kube.Poll(patient, func() (bool, error) {
		now, err := l.look()
		switch {
		// If the API server is down, the only sign of a lost event is an unfinished last line.
		case err != nil, now.pings > before.pings, !answered && !now.halfLine:
			return true, err
		case now.gaps > before.gaps, now.silent:
			return true, errUnwritten
		default:
			return false, nil
		}
	})
	if ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, errUnwritten) {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.silent = true
	l.lose(errUnwritten)
	return errUnwritten
}
