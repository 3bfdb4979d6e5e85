package settle

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/diff"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

const (
	replayPatience = 500 * time.Millisecond
	longestValue   = 60
)

// describeLoops says which reconciles keep running, and what keeps changing.
func (w *wait) describeLoops(ctx context.Context, hot []operator.Item) []string {
	if len(hot) == 0 {
		return nil
	}
	lines := describe(hot, func(item operator.Item) string {
		return fmt.Sprintf("%s is in a hot loop: it has reconciled %s %d times in %s", item.Controller(), item.Object(), item.Loop.Runs, operator.Span(item.Loop.Since))
	})
	// What has changed only in the first half of the loop is not part of it.
	age := time.Since(track.Latest(hot[0].Loop.Since, w.began))
	trails := w.Operator.Churning(ctx, w.Covers, time.Now().Add(-age/2))
	for _, trail := range trails[:min(len(trails), mostShown)] {
		if trail.Object.Name == "" {
			lines = append(lines, fmt.Sprintf("controller %q has created %d objects of kind %s", trail.Versions[0].Controller, trail.Count, trail.Object.Kind.Name))
			continue
		}
		lines = append(lines, fmt.Sprintf("%s has changed %d times:", trail.Object, trail.Count))
		for _, line := range describeChanges(trail, replay(ctx, w.Client, trail)) {
			lines = append(lines, "  "+line)
		}
	}
	if len(trails) == 0 {
		lines = append(lines, "no object keeps changing, so does a channel or another source keep queuing it?")
	}
	return lines
}

type event struct {
	deleted bool
	object  *unstructured.Unstructured
}

// replay returns an object's latest changes, which the API server keeps for its watches. That shows
// other writers' changes too, and spares keeping every object that the operator writes.
func replay(ctx context.Context, client *kube.Client, trail operator.Trail) (events []event) {
	ctx, cancel := context.WithTimeout(ctx, replayPatience)
	defer cancel()
	byAge := func(a, b *operator.Version) int {
		return cmp.Compare(kube.VersionOf(a.ResourceVersion), kube.VersionOf(b.ResourceVersion))
	}
	first, last := slices.MinFunc(trail.Versions, byAge).ResourceVersion, slices.MaxFunc(trail.Versions, byAge).ResourceVersion
	watcher, err := client.Whole(trail.Object).Watch(ctx, metav1.ListOptions{
		ResourceVersion: strconv.FormatUint(kube.VersionOf(first)-1, 10),
		FieldSelector:   fields.OneTermEqualSelector("metadata.name", trail.Object.Name).String(),
	})
	if err != nil {
		return nil
	}
	defer watcher.Stop()
	for e := range watcher.ResultChan() {
		object, ok := e.Object.(*unstructured.Unstructured)
		if !ok || e.Type == watch.Error {
			break
		}
		events = append(events, event{deleted: e.Type == watch.Deleted, object: object})
		if object.GetResourceVersion() == last {
			break
		}
	}
	return events
}

// describeChanges returns a line for each field that the events change, with its last change and all its writers.
func describeChanges(trail operator.Trail, events []event) (lines []string) {
	changes, writers := map[string]string{}, map[string]sets.Set[string]{}
	note := func(what, change, writer string) {
		changes[what], writers[what] = change, sets.New(writer).Union(writers[what])
	}
	for i := 1; i < len(events); i++ {
		before, after := events[i-1].object, events[i].object
		if events[i].deleted {
			continue
		}
		writer := writerOf(trail, before, after)
		if before.GetUID() != after.GetUID() {
			note("it is deleted, and created again", "", writer)
			continue
		}
		for _, change := range diff.Fields(content(before), content(after)) {
			values := fmt.Sprintf(" (last from %s to %s)", brief(change.Before), brief(change.After))
			if trail.Object.Kind.Is("secrets") {
				values = ""
			}
			note(change.Path, values+", written", writer)
		}
	}
	for _, what := range slices.Sorted(maps.Keys(changes)) {
		if len(lines) == 2*mostShown {
			return append(lines, fmt.Sprintf("and %d more fields", len(changes)-len(lines)))
		}
		lines = append(lines, printable.Line(what+changes[what]+" by "+strings.Join(sets.List(writers[what]), " and ")))
	}
	return lines
}

// content returns an object without the fields that change whenever any other does.
func content(object *unstructured.Unstructured) json.RawMessage {
	object = object.DeepCopy()
	object.SetResourceVersion("")
	object.SetGeneration(0)
	object.SetManagedFields(nil)
	encoded, _ := object.MarshalJSON() // It has come from JSON.
	return encoded
}

func brief(value string) string { return cmp.Or(printable.Brief(value, longestValue), "nothing") }

// writerOf names who made a change: one of the operator's controllers, or else a field manager.
func writerOf(trail operator.Trail, before, after *unstructured.Unstructured) string {
	for _, version := range trail.Versions {
		if version.ResourceVersion == after.GetResourceVersion() && version.Controller != "" {
			return fmt.Sprintf("controller %q", version.Controller)
		}
	}
	// A write moves its manager's time on, but that shows only once a second.
	entries := after.GetManagedFields()
	if changed := slices.DeleteFunc(slices.Clone(entries), func(entry metav1.ManagedFieldsEntry) bool {
		return slices.ContainsFunc(before.GetManagedFields(), func(old metav1.ManagedFieldsEntry) bool { return equality.Semantic.DeepEqual(old, entry) })
	}); len(changed) > 0 {
		entries = changed
	}
	if len(entries) == 0 {
		return "another client"
	}
	newest := slices.MaxFunc(entries, func(a, b metav1.ManagedFieldsEntry) int {
		return ptr.Deref(a.Time, metav1.Time{}).Compare(ptr.Deref(b.Time, metav1.Time{}).Time)
	})
	return fmt.Sprintf("another client (field manager %q)", newest.Manager)
}
