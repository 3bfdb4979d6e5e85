package track

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

func TestQueue(t *testing.T) {
	for name, test := range map[string]struct {
		merges bool
		do     func(*Queue[string])
		pushes int
		want   string
	}{
		"a queued key is pushed once": {false, func(q *Queue[string]) {
			q.Add("key", nil)
			q.Add("key", ptr.To(-1))
		}, 1, "queued prompted"},
		"unless its priority rises": {true, func(q *Queue[string]) {
			q.Add("key", ptr.To(-100))
			q.Add("key", nil)
		}, 2, "queued prompted"},
		"an event during a run is not lost": {false, func(q *Queue[string]) {
			q.Add("key", nil)
			q.Begin("key")
			q.Add("key", nil)
			q.End("key")
		}, 2, "queued prompted"},
		"the earlier timer counts": {false, func(q *Queue[string]) {
			q.AddAfter("key", 2*time.Hour, false, nil)
			q.AddAfter("key", time.Hour, false, nil)
			q.AddAfter("key", 3*time.Hour, false, nil)
		}, 0, "after 1h0m0s"},
		"a timer outlasts an event": {false, func(q *Queue[string]) {
			q.AddAfter("key", time.Hour, false, nil)
			q.Add("key", nil)
		}, 1, "queued prompted after 1h0m0s"},
		"except in a priority queue": {true, func(q *Queue[string]) {
			q.AddAfter("key", time.Hour, false, nil)
			q.Add("key", nil)
			q.AddAfter("key", time.Hour, false, nil)
		}, 1, "queued prompted"},
		"a timer fires once": {false, func(q *Queue[string]) {
			q.AddAfter("key", time.Hour, false, nil)
			timer := q.States()["key"].Timer
			q.Fire("key", timer)
			q.Begin("key")
			q.Fire("key", timer)
		}, 1, "running"},
		"a stopped queue has no timers": {false, func(q *Queue[string]) {
			q.AddAfter("key", time.Hour, false, nil)
			q.Stop()
			q.AddAfter("key", time.Hour, false, nil)
		}, 0, ""},
	} {
		pushes := 0
		q := &Queue[string]{Merges: test.merges, Push: func(string, *int) { pushes++ }}
		test.do(q)
		if got := describe(q.States()["key"]); got != test.want || pushes != test.pushes {
			t.Errorf("%s: got %q after %d pushes, want %q after %d", name, got, pushes, test.want, test.pushes)
		}
		q.Stop()
	}
}

func describe(state State) string {
	var words []string
	for i, is := range []bool{state.Queued, state.Running, state.Prompted} {
		if is {
			words = append(words, []string{"queued", "running", "prompted"}[i])
		}
	}
	if state.Timer != nil {
		words = append(words, fmt.Sprint("after ", state.Timer.Delay))
	}
	return strings.Join(words, " ")
}

func TestSeenNamesWhatIsNewChangedOrGone(t *testing.T) {
	object := func(name, version string) metav1.PartialObjectMetadata {
		return metav1.PartialObjectMetadata{ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}}
	}
	var seen Seen
	for _, name := range []string{"same", "changed", "gone", "seen to go"} {
		seen.Note(ptr.To(object(name, "1")), false)
	}
	seen.Note(ptr.To(object("seen to go", "2")), true)
	listed, err := VersionsOf(&metav1.PartialObjectMetadataList{Items: []metav1.PartialObjectMetadata{object("same", "1"), object("changed", "2"), object("new", "3")}})
	var missed []string
	for _, name := range seen.Missed(listed) {
		missed = append(missed, name.Name)
	}
	if slices.Sort(missed); err != nil || !slices.Equal(missed, []string{"changed", "gone", "new"}) {
		t.Errorf("got %q, %v", missed, err)
	}
}
