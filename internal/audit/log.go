package audit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const pingPatience = 2 * time.Second

var errLost = errors.New("the API server could not write all of its audit log; " +
	"make room in the temporary folder or set TMPDIR to another, and leave its audit flags as they are")

// A Log follows an audit log file that was written under Policy.
type Log struct {
	mu   sync.Mutex
	file *file
	// unhandled holds the events that are read and in history, but have not been acted on.
	unhandled []*event
	history   *history
	findOwner OwnerFinder

	actions actions
	denials denials
	// writing holds the namespace of each unfinished write, by audit id.
	writing map[string]string
	// removing holds the controllers' unfinished requests that may make an object go, by id.
	removing map[string]objectRef
	expected int
	misses   []miss
	// pings counts the requests that Check has made, and lost is set once an event has gone missing.
	pings int
	lost  bool
}

// NewLog creates the file at path, and reports the controllers' actions to record.
func NewLog(path string, record *Record) (*Log, error) {
	file, err := createFile(path)
	if err != nil {
		return nil, err
	}
	l := &Log{file: file, history: newHistory(), denials: newDenials(), writing: map[string]string{}, removing: map[string]objectRef{}}
	l.actions = actions{record: record, history: l.history, findOwner: l.search, swept: map[string]time.Time{}}
	return l, nil
}

// FindOwnersWith gives the Log a way to tell a missing owner from one in another namespace.
func (l *Log) FindOwnersWith(find OwnerFinder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.findOwner = find
}

// search leaves history at least as new as its answer.
func (l *Log) search(owner metav1.OwnerReference) (kube.Object, error) {
	if l.findOwner == nil || l.lost {
		return kube.Object{}, errors.ErrUnsupported
	}
	found, err := l.findOwner(owner)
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
		l.history.observe(e)
		l.unhandled = append(l.unhandled, e)
	})
	if err != nil {
		return fmt.Errorf("read the audit log: %w", err)
	}
	return nil
}

func (l *Log) handle(e *event) {
	if e.Stage == stageReceived {
		if !e.deletes() && e.ObjectRef.Namespace != "" && e.ObjectRef.Subresource == "" {
			l.writing[e.AuditID] = e.ObjectRef.Namespace
		}
		if e.byController() && e.Verb != "create" && e.ObjectRef.Subresource == "" {
			l.removing[e.AuditID] = e.ObjectRef
		}
		return
	}
	delete(l.writing, e.AuditID)
	delete(l.removing, e.AuditID)
	if e.UserAgent == kube.UserAgent && strings.HasPrefix(e.RequestURI, kube.PingPath) {
		l.pings++
	}
	l.denials.observe(e)
	l.actions.observe(e)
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

// Check returns an error unless the log has had every event so far. The API server
// serves on when it cannot write one, so Check makes a request and looks for it.
func (l *Log) Check(ctx context.Context, client *kube.Client) error {
	look := func() (pings int, lost, halfLine bool, err error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err = l.sync()
		return l.pings, l.lost, len(l.file.partial) > 0, err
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
	return slices.Clone(l.denials.all), err
}

// DenialsSince returns the distinct requests that RBAC has refused since a time, oldest first.
func (l *Log) DenialsSince(since time.Time) []Denial {
	return l.denialsWhere(func(d Denial) bool { return !l.denials.last[d].Before(since) })
}

// DenialsBearingOn returns those that may keep a controller from removing its finalizer from an object.
func (l *Log) DenialsBearingOn(o kube.Object) []Denial {
	return l.denialsWhere(func(d Denial) bool {
		gone, _ := l.history.deleted.get(o.UID)
		return l.denials.bearsOn(d, o, gone.at)
	})
}

func (l *Log) denialsWhere(keep func(Denial) bool) []Denial {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Denials reports a broken log.
	return slices.DeleteFunc(slices.Clone(l.denials.all), func(d Denial) bool { return !keep(d) })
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
	clear(l.removing)
	clear(l.history.deleting)
}

// Sweeping reports whether the namespace controller seems to be emptying a namespace now.
func (l *Log) Sweeping(namespace string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Writes reports a broken log.
	return time.Since(l.actions.swept[namespace]) < sweepGap
}
