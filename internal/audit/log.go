package audit

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	searchesPerSecond = 20
	searchBurst       = 40
	searchPause       = 10 * time.Second
)

var errLost = errors.New("the API server could not write all of its audit log; " +
	"make room in the temporary folder or set TMPDIR to another, and leave its audit flags as they are")

// A Log follows an audit log file that the API server writes under [Policy].
type Log struct {
	mu   sync.Mutex
	file *file
	// unhandled holds the events that have been read and added to history, but not yet
	// passed to handle.
	unhandled []*event
	history   *history
	written   written

	findOwner    OwnerFinder
	searches     *rate.Limiter
	searchFailed time.Time

	actions actions
	denials denials
	// writing holds the namespace of each unfinished write, by audit id.
	writing map[string]string
	// removing holds the controllers' unfinished requests that may remove an object, by audit id.
	removing map[string]objectRef
	misses   []miss
	// pings counts the requests from Check that have appeared in the log. lost is set once
	// an event is known to be missing.
	pings int
	lost  bool
}

// NewLog returns a Log that follows the file at path, which it creates if necessary. The
// Log adds the controllers' actions to record.
func NewLog(path string, record *Record) (*Log, error) {
	file, err := createFile(path)
	if err != nil {
		return nil, err
	}
	l := &Log{file: file, history: newHistory(), denials: newDenials(), writing: map[string]string{}, removing: map[string]objectRef{}}
	l.written.kinds = map[schema.GroupResource]*kindWritten{}
	l.searches = rate.NewLimiter(searchesPerSecond, searchBurst)
	l.actions = actions{record: record, history: l.history, findOwner: l.search, swept: map[string]time.Time{}}
	return l, nil
}

// SkipPast skips the events written so far, which belong to earlier users of the cluster.
func (l *Log) SkipPast() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file.skip()
}

// Path returns the path of the audit log file.
func (l *Log) Path() string { return l.file.path }

// FindOwnersWith gives the Log a way to tell a missing owner from one in another namespace.
func (l *Log) FindOwnersWith(find OwnerFinder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.findOwner = find
}

// search looks for an owner with findOwner. It then reads the log again, so that history is
// at least as new as the result.
func (l *Log) search(owner metav1.OwnerReference) (kube.Object, error) {
	// A search holds the Log's lock, which clients' failed requests wait for in Explaining.
	// So searches are rate-limited, and suspended for a while after one times out.
	if l.findOwner == nil || l.lost || time.Since(l.searchFailed) < searchPause || !l.searches.Allow() {
		return kube.Object{}, errors.ErrUnsupported
	}
	found, err := l.findOwner(owner)
	if errors.Is(err, context.DeadlineExceeded) {
		l.searchFailed = time.Now()
	}
	return found, errors.Join(err, l.read())
}

// Close stops following the file.
func (l *Log) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file.open.Close()
}

// Sync reads and handles the new events. The API server writes a request's event before it
// ends the response, so they include every request that has returned.
func (l *Log) Sync() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.sync()
}

func (l *Log) sync() error {
	err := l.read()
	// Handling an event can read more of them.
	for i := 0; i < len(l.unhandled); i++ {
		l.handle(l.unhandled[i])
	}
	l.unhandled = nil
	l.explainMisses()
	return err
}

func (l *Log) read() error {
	err := l.file.read(func(line []byte) {
		e, err := decodeEvent(line)
		// A write that a full disk cut short leaves half a line, which runs into the next.
		if err != nil {
			l.lose()
			return
		}
		if l.written.observe(e); !e.isRoutineWrite() {
			l.history.observe(e)
		}
		l.unhandled = append(l.unhandled, e)
	})
	if err != nil {
		return fmt.Errorf("read the audit log: %w", err)
	}
	return nil
}

func (l *Log) handle(e *event) {
	if e.Stage != stageReceived {
		delete(l.writing, e.AuditID)
	} else if !e.deletes() && e.ObjectRef.Namespace != "" && e.ObjectRef.Subresource == "" {
		l.writing[e.AuditID] = e.ObjectRef.Namespace
	}
	if e.isRoutineWrite() {
		return
	}
	if e.Stage == stageReceived {
		if _, announced := e.announced(); announced || e.byController() && e.Verb != "create" && e.ObjectRef.Subresource == "" {
			l.removing[e.AuditID] = e.ObjectRef
		}
		return
	}
	delete(l.removing, e.AuditID)
	if e.UserAgent == kube.UserAgent && strings.HasPrefix(e.RequestURI, kube.PingPath) {
		l.pings++
	}
	l.denials.observe(e)
	l.actions.observe(e)
	if e.ObjectRef.is("pods") && strings.Contains(e.ResponseStatus.Message, "no preferred addresses found") {
		l.actions.record.explainNoKubelet(e.ObjectRef)
	}
	if m, missed := missOf(e); missed {
		l.misses = append(l.misses, m)
	}
	// Explain misses now, from what had happened at the time, before later events are handled.
	l.explainMisses()
}

func (l *Log) lose() {
	if !l.lost {
		l.actions.record.markIncomplete(errLost)
	}
	l.lost = true
}
