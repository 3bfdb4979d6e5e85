package audit

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/go-logr/logr"

	"github.com/kcmenv/envtest-kcm/internal/logging"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestLogFollowsHalfWrittenLinesAndRotation(t *testing.T) {
	path := filepath.Join(t.TempDir(), "audit")
	log, err := NewLog(path, NewRecord(logging.To(logr.Discard(), io.Discard)))
	kit.Must(t, err)
	defer log.Close()
	write := func(text string) {
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		kit.Must(t, err)
		defer file.Close()
		_, err = file.WriteString(text)
		kit.Must(t, err)
	}
	refusal := func(verb string) string {
		return fmt.Sprintf(`{"verb": %q, "user": {"username": "u"}, "objectRef": {"resource": "pods"}, "responseStatus": {"code": 403},`+
			` "annotations": {"authorization.k8s.io/decision": "forbid", "long": %q}}`+"\n", verb, strings.Repeat("x", 10000))
	}
	want := func(count int) {
		t.Helper()
		if denials, err := log.Denials(); err != nil || len(denials) != count {
			t.Fatalf("got %v, %v; want %d denials", denials, err, count)
		}
	}
	write(refusal("get")[:50])
	want(0)
	write(refusal("get")[50:])
	want(1)
	write(refusal("list"))
	kit.Must(t, os.Rename(path, path+".old"))
	write(refusal("watch") + refusal("get"))
	want(3)

	// A process that attaches may come at the end of a line, or in the middle of one.
	for _, cut := range []int{0, 50} {
		write(refusal("create")[:cut])
		log, err = NewLog(path, NewRecord(logging.To(logr.Discard(), io.Discard)))
		kit.Must(t, err)
		defer log.Close()
		kit.Must(t, log.SkipPast())
		write(refusal("create")[cut:] + refusal("delete"))
		if want(map[int]int{0: 2, 50: 1}[cut]); log.lost {
			t.Errorf("the rest of a line, after %d bytes, was taken for a broken event", cut)
		}
	}
}

func TestRecordIsBoundedForADeepCascade(t *testing.T) {
	var logged kit.Buffer
	record := NewRecord(logged.Logger())
	record.budget.SetLimit(0)
	const total = 50000
	for i := range total {
		record.Add(Action{Verb: Deleted, Name: fmt.Sprint(i), Reason: fmt.Sprint("owner ", i)})
	}
	record.Summarize(true)
	logged.AwaitLine(t, "49000 more actions were not logged")
	lines := record.Lines()
	if len(logged.Lines()) != logBurst+1 || len(lines) != total-keptActions+1 {
		t.Errorf("logged %d lines and kept %d", len(logged.Lines()), len(lines))
	}
	kit.WantText(t, lines[0]+lines[len(lines)-1], "20000 earlier actions are not kept", "owner 49999")
}

func TestAReasonIsLoggedAgainAfterAPause(t *testing.T) {
	var logged kit.Buffer
	record := NewRecord(logged.Logger())
	record.perReason.put("earlier", streak{count: logsPerReason, last: time.Now().Add(-2 * streakGap)})
	record.Add(Action{Verb: Deleted, Reason: "earlier"})
	kit.WantText(t, logged.String(), "earlier")
}
