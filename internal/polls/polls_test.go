package polls

import (
	"fmt"
	"testing"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func TestWhenAPollHasStalled(t *testing.T) {
	list := audittest.Done("test", "list", "jobs.batch shop/")
	marked, informers := list, list
	marked.AuditID, informers.RequestURI = "operator-1", list.RequestURI+"?resourceVersion=0"
	events := map[rune]audit.Event{
		'r': list, 'o': marked, 'i': informers,
		'c': audittest.Done(kube.ManagerUser, "list", "jobs.batch shop/"),
		'w': audittest.Done(kube.ManagerUser, "update", "jobs.batch/status shop/a"),
		'e': audittest.Done(kube.ManagerUser, "update", "jobs.batch elsewhere/a"),
	}
	// Each character is a tenth of a second. '<' takes the clock back, for an event that is logged late.
	for history, want := range map[string]bool{
		"rrrrrr":                              false,
		"rrrrrrr":                             true,
		"r.r.r.r":                             true,
		"r.....r.....r":                       false,
		"rrrrrrrwr":                           false,
		"rrrrrrr<w":                           false,
		"rrrrrrrw":                            true,
		"rrrerrr":                             true,
		"rrrwrrrrrrr":                         true,
		"rrwrrwrrwrrwrrwrrwrrwrrwrrwrrwrr":    true,
		"rrr...............................r": false,
		"oooooooo":                            false,
		"iiiiiiii":                            false,
		"cccccccc":                            false,
	} {
		log, now := audittest.New(t), time.Now()
		tracker := NewTracker(log.Log)
		for _, step := range history {
			if step == '<' {
				now = now.Add(-150 * time.Millisecond)
				continue
			}
			if e, happens := events[step]; happens {
				log.Add(audittest.At(e, now))
			}
			now = now.Add(100 * time.Millisecond)
		}
		if got := tracker.Of(list.ObjectRef).Stalled(); got != want {
			t.Errorf("%s: stalled is %t", history, got)
		}
	}
}

func TestWhatIsAwaited(t *testing.T) {
	log, began := audittest.New(t), time.Now().Add(-time.Second)
	tracker := NewTracker(log.Log)
	read := func(name string, after time.Duration) audit.Event {
		return audittest.At(audittest.Done("test", "get", "secrets "+name), began.Add(after))
	}
	log.Add(audittest.Poll(read("shop/long-ago", -time.Minute), 10)...)
	log.Add(read("shop/once", 0))
	log.Add(audittest.Poll(read("shop/beside", 0), 10)...)
	log.Add(audittest.Poll(read("shop/last", time.Millisecond), 10)...)
	log.Add(read("another-tests/latest", time.Second))
	got := tracker.Awaited(func(p Poll) bool { return p.Namespace == "shop" })
	if want := "[secrets shop/last secrets shop/beside]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}

func TestATearDownDoesNotAnswerAStalledPoll(t *testing.T) {
	log, list := audittest.New(t), audittest.Done("test", "list", "jobs.batch shop/")
	tracker, later := NewTracker(log.Log), time.Now().Add(time.Second)
	log.Add(audittest.Poll(list, 8)...)
	stalled := tracker.Of(list.ObjectRef)
	log.Add(audittest.At(audittest.Done("test", "delete", "secrets shop/owner"), later), audittest.At(list, later))
	if next := tracker.Of(list.ObjectRef); !stalled.Stalled() || next.Began.Equal(stalled.Began) {
		t.Errorf("the tear-down's read went on with the poll of %s", stalled.Began)
	}
}

// A read is logged only once it has been answered, and by then the test may have begun its tear-down.
func TestAnAnswerCountsEvenIfItIsLoggedAfterTheTearDown(t *testing.T) {
	log, list := audittest.New(t), audittest.Done("test", "list", "jobs.batch shop/")
	tracker, later := NewTracker(log.Log), time.Now().Add(time.Second)
	log.Add(audittest.Poll(list, 8)...)
	stalled := tracker.Of(list.ObjectRef)
	log.Add(
		audittest.At(audittest.Done(kube.ManagerUser, "create", "jobs.batch shop/a"), later),
		audittest.At(audittest.Done("test", "delete", "secrets shop/owner"), later.Add(2*time.Millisecond)),
		audittest.At(list, later.Add(time.Millisecond)),
	)
	if answered := tracker.Of(list.ObjectRef); !answered.Began.Equal(stalled.Began) || answered.Stalled() {
		t.Errorf("the poll of %s was not answered", stalled.Began)
	}
}
