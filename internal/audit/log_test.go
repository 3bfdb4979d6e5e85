package audit_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// heard holds the verb of each event, and "GAP" for each gap.
type heard []string

func (h *heard) Observe(e *audit.Event) { *h = append(*h, e.Verb) }

func (h *heard) Break(lost error) {
	if lost != nil {
		*h = append(*h, "GAP")
	}
}

// line returns an event that is longer than a reader's buffer.
func line(verb string) string {
	encoded, _ := json.Marshal(audit.Event{Verb: verb, UserAgent: strings.Repeat("x", 10000)})
	return string(encoded) + "\n"
}

// A server writes a log as the API server does.
type server struct {
	audittest.Log
	t         *testing.T
	rotations int
}

func (s *server) write(text string) { s.Append(s.Paths().Events, text) }

func (s *server) rotate() {
	backup := func(i int) string {
		return fmt.Sprintf("%s-%d.jsonl", strings.TrimSuffix(s.Paths().Events, ".jsonl"), i)
	}
	s.rotations++
	kit.Must(s.t, os.Rename(s.Paths().Events, backup(s.rotations)))
	kit.Must(s.t, os.RemoveAll(backup(s.rotations-1)))
}

func TestEveryEventOrGapIsHandedOutInOrder(t *testing.T) {
	for name, test := range map[string]struct {
		act  func(*server)
		want string
	}{
		"a line that is read half written": {func(s *server) {
			s.write(line("a")[:50])
			s.Sync()
			s.write(line("a")[50:])
		}, "a"},
		"one rotation between reads": {func(s *server) {
			for _, verb := range []string{"a", "b"} {
				s.write(line(verb))
				s.rotate()
				s.write(line(verb))
				s.Sync()
			}
		}, "a a b b"},
		"two rotations between reads": {func(s *server) {
			for _, verb := range []string{"a", "b"} {
				s.write(line(verb))
				s.rotate()
			}
			s.write(line("c"))
		}, "a GAP c"},
		"a write that a full disk cut short": {func(s *server) { s.write(line("a")[:50] + line("b") + line("c")) }, "GAP c"},
		"an event that the server could not write": {func(s *server) {
			s.write(line("a"))
			s.Append(s.Paths().ServerLog, "E1231 metrics.go:110] Error in audit plugin 'log' affecting 1 audit events\n")
		}, "a GAP"},
		"attaching at the end of a line": {func(s *server) {
			s.write(line("a"))
			kit.Must(s.t, s.SkipPast())
			s.write(line("b"))
		}, "b"},
		"attaching in the middle of a line": {func(s *server) {
			s.write(line("a")[:50])
			kit.Must(s.t, s.SkipPast())
			s.write(line("a")[50:] + line("b"))
		}, "b"},
	} {
		t.Run(name, func(t *testing.T) {
			s, got := &server{Log: audittest.New(t), t: t}, heard{}
			s.Subscribe(&got)
			test.act(s)
			s.Sync()
			if strings.Join(got, " ") != test.want || (s.Lost() != nil) != strings.Contains(test.want, "GAP") {
				t.Errorf("got %q and the loss %v, want %q", got, s.Lost(), test.want)
			}
		})
	}
}

// unlogged is an API server that writes no event. It answers if it is true.
type unlogged bool

func (u unlogged) Responds(context.Context, time.Duration) bool { return bool(u) }

func TestALogThatHasStoppedIsAGap(t *testing.T) {
	log, got := audittest.New(t), heard{}
	log.Subscribe(&got)
	if err := log.Check(t.Context(), unlogged(false)); err != nil || len(got) > 0 {
		t.Errorf("got %v and %q for an API server that is down", err, got)
	}
	kit.WantError(t, log.Check(t.Context(), unlogged(true)), "could not write")
	kit.Must(t, log.Check(t.Context(), log))
	if got[0] != "GAP" || log.Lost() == nil {
		t.Errorf("got %q and the loss %v, want the gap remembered", got, log.Lost())
	}
}
