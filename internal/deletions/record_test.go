package deletions

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func newRecord(t *testing.T) (*Record, audittest.Log, *kit.Buffer) {
	log, logged := audittest.New(t), &kit.Buffer{}
	return NewRecord(log.Log, logged.Logger()), log, logged
}

func TestRecordIsBoundedForADeepCascade(t *testing.T) {
	record, _, logged := newRecord(t)
	record.budget.SetLimit(0)
	const total = 50000
	for i := range total {
		record.add(Action{Verb: Deleted, Name: fmt.Sprint(i), Reason: fmt.Sprint("owner ", i)})
	}
	record.summarize(true)
	logged.AwaitLine(t, "49000 more actions were not logged")
	lines := record.Lines()
	if len(logged.Lines()) != logBurst+1 || len(lines) != total-keptActions+1 {
		t.Errorf("logged %d lines and kept %d", len(logged.Lines()), len(lines))
	}
	kit.WantText(t, lines[0]+lines[len(lines)-1], "20000 earlier actions are not kept", "owner 49999")
}

func TestAReasonIsLoggedAgainAfterAPause(t *testing.T) {
	record, _, logged := newRecord(t)
	record.perReason.Put("earlier", streak{count: logsPerReason, last: time.Now().Add(-2 * streakGap)})
	record.add(Action{Verb: Deleted, Reason: "earlier"})
	kit.WantText(t, logged.String(), "earlier")
}

// collected returns the events of the garbage collector deleting a ConfigMap whose owner it has not found.
func collected(name string) []audit.Event {
	read := audittest.Done(kube.CollectorUser, "get", "configmaps "+name)
	read.ResponseObject = json.RawMessage(`{"metadata": {"uid": "1", "labels": {"app": "shop"}, "ownerReferences": [
		{"apiVersion": "v1", "kind": "Secret", "name": "owner", "uid": "6871dcd2-3a46-478a-a953-0c07f654750f"}]}}`)
	return []audit.Event{read, audittest.Done(kube.CollectorUser, "delete", "configmaps "+name)}
}

// notFound has a client's request get NotFound, with the given audit id.
func notFound(t *testing.T, record *Record, log audittest.Log, id, name string) {
	answer := kube.RoundTripperFunc(func(*http.Request) (*http.Response, error) {
		event := audittest.Failed(audittest.Done("test", "get", "configmaps "+name), http.StatusNotFound)
		event.AuditID = id
		log.Add(event)
		return &http.Response{StatusCode: http.StatusNotFound, Header: http.Header{"Audit-Id": {id}}, Body: http.NoBody}, nil
	})
	response, err := record.roundTrip(httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil), answer)
	kit.Must(t, err)
	kit.Must(t, response.Body.Close())
}

func TestOneTestsNotFoundDelaysNoOther(t *testing.T) {
	record, log, logged := newRecord(t)
	searching, answer, gaveUp := make(chan struct{}), make(chan struct{}), new(atomic.Bool)
	defer record.Follow(func(ctx context.Context, _ metav1.OwnerReference) (kube.OwnerSearch, error) {
		close(searching)
		select {
		case <-answer:
		case <-ctx.Done():
			gaveUp.Store(true)
		}
		return kube.OwnerSearch{Kind: kube.Core("Secret", true), Namespace: "elsewhere"}, nil
	})()
	log.Add(collected("slow/child")...)
	<-searching
	returned := make(chan struct{})
	go func() {
		defer close(returned)
		notFound(t, record, log, "first", "slow/child")
	}()

	notFound(t, record, log, "second", "other/absent")
	if gaveUp.Load() {
		t.Error("another request waited for the search")
	}
	close(answer)
	<-returned
	kit.WantText(t, logged.String(), "is in another namespace, elsewhere", "NotFound")
}

func TestARequestWhoseEndIsLostIsNotAwaitedAgain(t *testing.T) {
	for name, lose := range map[string]func(*Record, audittest.Log){
		"in a gap":   func(_ *Record, log audittest.Log) { log.Lose() },
		"in silence": func(record *Record, _ audittest.Log) { record.CatchUp() },
	} {
		record, log, _ := newRecord(t)
		log.Add(audittest.Begun(audittest.Done(kube.NamespaceUser, "deletecollection", "secrets shop/")))
		if len(record.removing) != 1 {
			t.Fatal("the request is not awaited")
		}
		lose(record, log)
		if len(record.removing) > 0 {
			t.Errorf("%s: every later wait is held up by %v", name, record.removing)
		}
	}
}
