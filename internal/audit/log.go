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

// A Log follows an audit log file that was written under Policy.
type Log struct {
	mu   sync.Mutex
	file *file
	// unhandled holds the events that are read and in history, but have not been acted on.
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
	// removing holds the controllers' unfinished requests that may make an object go, by id.
	removing map[string]objectRef
	misses   []miss
	// pings counts the requests that Check has made, and lost is set once an event has gone missing.
	pings int
	lost  bool
}

// NewLog follows the file at path, which it creates if need be, and reports the controllers' actions to record.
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

// SkipPast leaves out the events so far, which belong to whoever used the cluster before.
func (l *Log) SkipPast() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.file.skip()
}

// Path returns the log's file.
func (l *Log) Path() string { return l.file.path }

// FindOwnersWith gives the Log a way to tell a missing owner from one in another namespace.
func (l *Log) FindOwnersWith(find OwnerFinder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.findOwner = find
}

// search leaves history at least as new as its answer.
func (l *Log) search(owner metav1.OwnerReference) (kube.Object, error) {
	// Requests that have failed wait for the log meanwhile, so searching is rationed, and pauses after a failure.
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

// Sync reads the new events. The API server writes an event before it ends the
// response, so they include every request that has returned.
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
	// A miss is explained by what had happened by then, and not by later events.
	l.explainMisses()
}

func (l *Log) lose() {
	if !l.lost {
		l.actions.record.markIncomplete(errLost)
	}
	l.lost = true
}
