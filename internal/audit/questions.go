package audit

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const pingPatience = 2 * time.Second

// Check returns an error if the audit log may be missing events. The API server keeps serving when
// it cannot write the log, so Check makes a request and waits for its event to appear.
func (l *Log) Check(ctx context.Context, client *kube.Client) error {
	look := func() (pings int, lost, halfLine bool, err error) {
		l.mu.Lock()
		defer l.mu.Unlock()
		err = l.sync()
		return l.pings, l.lost, len(l.file.partial) > 0, err
	}
	before, _, _, _ := look()
	// If the API server is down, the only sign of a lost event is an unfinished last line.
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

// DenialsBearingOn returns the denials that may keep a controller from removing its
// finalizer from an object.
func (l *Log) DenialsBearingOn(o kube.Object) []Denial {
	return l.denialsWhere(func(d Denial) bool {
		gone, _ := l.history.deleted.get(o.UID)
		create, _ := l.history.created.get(refOf(o))
		return l.denials.bearsOn(d, o, cmp.Or(create.at, o.CreationTimestamp.Time), gone.at)
	})
}

// AskedSince reports whether a client has read an object since a time, or listed its kind
// in its namespace.
func (l *Log) AskedSince(o kube.Object, since time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	ref := refOf(o)
	read, _ := l.history.asked.get(ref)
	ref.Name = ""
	listed, _ := l.history.asked.get(ref)
	return read.After(since) || o.Namespace != "" && listed.After(since)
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

// ForgetWrites forgets the unfinished requests. Call it when the API server restarts, which
// ends them without audit events. The server may also come back with different data, so
// WrittenSince no longer claims to be complete.
func (l *Log) ForgetWrites() {
	l.mu.Lock()
	defer l.mu.Unlock()
	_ = l.sync() // Writes reports a broken log.
	l.written.fromEmpty = false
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
