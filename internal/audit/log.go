package audit

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const pingPatience = 2 * time.Second

var errLost = errors.New("the API server could not write all of its audit log; " +
	"make room in the temporary folder or set TMPDIR to another, and leave its audit flags as they are")

// A Log follows an audit log file that was written under Policy.
type Log struct {
	mu      sync.Mutex
	path    string
	file    *os.File
	reader  *bufio.Reader
	partial []byte

	actions actions
	denials []Denial
	denied  map[Denial]bool
	// writing holds the namespace of each unfinished write, by audit id.
	writing map[string]string
	// pings counts the requests that Check has made, and lost is set once an event has gone missing.
	pings int
	lost  bool
}

// NewLog creates the file at path, and reports the controllers' actions to record.
func NewLog(path string, record *Record) (*Log, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	return &Log{
		path: path, file: file, reader: bufio.NewReader(file),
		actions: newActions(record), denied: map[Denial]bool{}, writing: map[string]string{},
	}, nil
}

// Close stops following the file.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file.Close()
}

// Sync reads the new events. The API server writes an event before it ends the
// response, so they include every request that has returned.
func (l *Log) Sync() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sync()
}

func (l *Log) sync() error {
	// Rotation is checked first, so that the old file is read to its true end.
	current, statErr := os.Stat(l.path)
	open, err := l.file.Stat()
	if err == nil {
		err = l.drain()
	}
	if err != nil {
		return fmt.Errorf("read the audit log: %w", err)
	}
	if statErr != nil || os.SameFile(current, open) {
		return nil //nolint:nilerr // The file is missing for a moment while it rotates.
	}
	next, err := os.Open(l.path)
	if err != nil {
		return fmt.Errorf("read the audit log: %w", err)
	}
	_ = l.file.Close()
	l.file = next
	l.reader.Reset(next)
	return l.drain()
}

func (l *Log) drain() error {
	for {
		chunk, err := l.reader.ReadSlice('\n')
		l.partial = append(l.partial, chunk...)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, bufio.ErrBufferFull):
			continue
		case err != nil:
			return err
		}
		var e event
		// A write that a full disk cut short leaves half a line, which runs into the next.
		if json.Unmarshal(l.partial, &e) != nil {
			l.lose()
		} else {
			l.handle(&e)
		}
		l.partial = l.partial[:0]
	}
}

func (l *Log) handle(e *event) {
	if e.Stage == "RequestReceived" {
		if e.ObjectRef.Namespace != "" && e.ObjectRef.Subresource == "" {
			l.writing[e.AuditID] = e.ObjectRef.Namespace
		}
		return
	}
	delete(l.writing, e.AuditID)
	if e.UserAgent == kube.UserAgent && strings.HasPrefix(e.RequestURI, kube.PingPath) {
		l.pings++
	}
	for _, denial := range denialsOf(e) {
		if !l.denied[denial] {
			l.denied[denial] = true
			l.denials = append(l.denials, denial)
		}
	}
	l.actions.observe(e)
}

func (l *Log) lose() {
	if !l.lost {
		l.actions.record.markIncomplete(errLost)
	}
	l.lost = true
}

// Check returns an error unless the log has had every event so far. The API server
// serves on when it cannot write one, so Check makes a request and looks for it.
func (l *Log) Check(ctx context.Context, client *kube.Client) error {
	look := func() (pings int, lost, halfLine bool, err error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err = l.sync()
		return l.pings, l.lost, len(l.partial) > 0, err
	}
	before, _, _, _ := look()
	// While the API server is down, only a line that it left unfinished can tell.
	answered := client.Responds(ctx, pingPatience)
	patient, cancel := context.WithTimeout(ctx, pingPatience)
	defer cancel()
	err := kube.Poll(patient, func() (bool, error) {
		pings, lost, halfLine, err := look()
		if lost {
			return false, errLost
		}
		return pings > before || !answered && !halfLine, err
	})
	if errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.lose()
		return errLost
	}
	return err
}

// Denials returns each distinct request that RBAC has refused, oldest first.
func (l *Log) Denials() ([]Denial, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.sync()
	return slices.Clone(l.denials), err
}

// Writes returns the ids of the unfinished requests that may create an object in a namespace.
func (l *Log) Writes(namespace string) ([]string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	err := l.sync()
	var ids []string
	for id, target := range l.writing {
		if target == namespace {
			ids = append(ids, id)
		}
	}
	return ids, err
}

// ForgetWrites is for a restart of the API server, which ends its requests without logging that.
func (l *Log) ForgetWrites() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Writes reports a broken log.
	clear(l.writing)
}

// Sweeping reports whether the namespace controller seems to be emptying a namespace now.
func (l *Log) Sweeping(namespace string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Writes reports a broken log.
	return time.Since(l.actions.swept[namespace]) < sweepGap
}
