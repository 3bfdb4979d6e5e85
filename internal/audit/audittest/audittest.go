// Package audittest writes audit logs for tests, in the API server's place.
package audittest

import (
	"context"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A Log is an audit.Log whose events a test writes.
type Log struct {
	*audit.Log
	t testing.TB
}

// New returns an empty Log.
func New(t testing.TB) Log {
	dir := t.TempDir()
	log, err := audit.Open(audit.Paths{Events: filepath.Join(dir, "audit.jsonl"), ServerLog: filepath.Join(dir, "server.log")})
	kit.Must(t, err)
	t.Cleanup(func() { kit.Must(t, log.Close()) })
	return Log{Log: log, t: t}
}

// Append adds text to a file.
func (l Log) Append(path, text string) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	kit.Must(l.t, err)
	defer file.Close()
	_, err = file.WriteString(text)
	kit.Must(l.t, err)
}

// AddLine writes a line, and has the Log read it.
func (l Log) AddLine(line string) {
	l.Append(l.Paths().Events, line+"\n")
	l.Sync()
}

// Add writes events, and has the Log read them.
func (l Log) Add(events ...audit.Event) {
	for _, event := range events {
		line, err := json.Marshal(event)
		kit.Must(l.t, err)
		l.AddLine(string(line))
	}
}

// Lose leaves a gap in the log.
func (l Log) Lose() { l.AddLine(`{"half of an ev`) }

// Responds implements audit.Pinger, for an API server that writes its log.
func (l Log) Responds(context.Context, time.Duration) bool {
	l.Add(audit.Event{UserAgent: kube.UserAgent, RequestURI: kube.PingPath})
	return true
}

// Done returns the event of a user's request that has succeeded. object is "RESOURCE",
// "RESOURCE NAME" or "RESOURCE NAMESPACE/NAME", where RESOURCE may end in a subresource.
func Done(user, verb, object string) audit.Event {
	e := audit.Event{Verb: verb, RequestReceivedTimestamp: time.Now(), StageTimestamp: time.Now()}
	e.User.Username, e.UserAgent = user, "program/"+user
	e.ResponseStatus.Code = http.StatusOK
	if verb == "create" {
		e.ResponseStatus.Code = http.StatusCreated
	}
	resource, name, _ := strings.Cut(object, " ")
	resource, subresource, _ := strings.Cut(resource, "/")
	parsed := schema.ParseGroupResource(resource)
	e.ObjectRef = audit.Ref{APIGroup: parsed.Group, Resource: parsed.Resource, Subresource: subresource, Name: name}
	if namespace, name, namespaced := strings.Cut(name, "/"); namespaced {
		e.ObjectRef.Namespace, e.ObjectRef.Name = namespace, name
		e.RequestURI = "/api/v1/namespaces/" + namespace + "/" + resource
	}
	return e
}

// Failed returns e as a request that ended with an error's status code.
func Failed(e audit.Event, code int) audit.Event {
	e.ResponseStatus.Code = code
	return e
}

// At returns e as a request that was made at a time.
func At(e audit.Event, at time.Time) audit.Event {
	e.RequestReceivedTimestamp, e.StageTimestamp = at, at
	return e
}

// Poll returns the events of a read that is repeated every tenth of a second from now on.
func Poll(read audit.Event, times int) (events []audit.Event) {
	for i := range times {
		events = append(events, At(read, read.StageTimestamp.Add(time.Duration(i)*100*time.Millisecond)))
	}
	return events
}

// Begun returns the event for the start of a request.
func Begun(e audit.Event) audit.Event {
	e.Stage = "RequestReceived"
	return Failed(e, 0)
}
