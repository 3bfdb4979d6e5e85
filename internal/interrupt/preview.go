package interrupt

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/outcome"
)

// preview notes a write in the journal, and finds out whether it is going to change anything. Operators
// make many that do not, and how many differs from run to run. A fault at one of those would test nothing.
func (r *run) preview(w operator.Write, sent metav1.PartialObjectMetadata) (_ write, changes bool) {
	ctx, object := w.HTTP.Context(), objectOf(w.Request)
	intent := write{
		byTest: w.Manager == nil, verb: w.Verb, ref: w.Ref, kind: schema.GroupKind{Group: w.APIGroup, Kind: sent.Kind},
		inReconcile: len(w.Callers) > 0,
	}
	r.locked(func() { intent.step = r.step })
	if w.Is("secrets") {
		r.noteSecret(faults.Body(w.HTTP))
	}
	if w.Verb == "deletecollection" {
		doomed := r.journal.noteAll(ctx, object, w.HTTP.URL.Query(), intent.byTest)
		for _, each := range doomed {
			intent.kind = each.GroupVersionKind().GroupKind()
		}
		return intent, len(doomed) > 0
	}
	if w.Name == "" {
		intent.ref.Name = sent.GenerateName + "*"
		return intent, sent.GenerateName != ""
	}
	before, err := r.journal.note(ctx, object, w.Subresource, intent.byTest)
	if before == nil {
		// An update or an apply may create its object too.
		return intent, err == nil && w.Subresource == "" && (w.Verb == "create" || sent.Kind != "" && w.Verb != "delete" && sent.ResourceVersion == "")
	}
	intent.kind = before.GroupVersionKind().GroupKind()
	switch {
	case w.Verb == "create" && w.Subresource == "":
		return intent, false
	case w.Verb == "create", w.Verb == "delete":
		return intent, before.GetDeletionTimestamp() == nil
	case intent.byTest:
		return intent, true
	}
	intent.conditional = sent.ResourceVersion != ""
	intent.changed, intent.result = r.tryOut(ctx, w, before)
	return intent, len(intent.changed) > 0
}

// tryOut returns the paths that an update or a patch would change, and the part of the object that it writes.
func (r *run) tryOut(ctx context.Context, w operator.Write, before *unstructured.Unstructured) (changed []string, result []outcome.Field) {
	after := dryRun(w)
	// Somebody else has changed the object in between.
	for attempt := 1; after != nil && before != nil && after.GetResourceVersion() != before.GetResourceVersion() && attempt < attempts; attempt++ {
		before, _ = r.journal.read(ctx, objectOf(w.Request))
		after = dryRun(w)
	}
	if after == nil || before == nil {
		return nil, nil
	}
	was, is := fieldsOf(before), fieldsOf(after)
	if w.Subresource == "scale" {
		was, is = within(was, "spec.replicas"), within(is, "spec.replicas")
	}
	// A time in a status changes only if the second has, so it would make a write of what is none in the next run.
	if w.Subresource == "status" {
		was, is = r.masks.Fields(within(was, "status")), r.masks.Fields(within(is, "status"))
	}
	for _, field := range outcome.Changes(was, is) {
		changed = append(changed, field.Path)
	}
	// The status moves on by itself.
	if w.Subresource == "" {
		is = slices.DeleteFunc(is, func(field outcome.Field) bool { return outcome.Within(field.Path, "status") })
		changed = slices.DeleteFunc(changed, func(path string) bool { return strings.HasSuffix(path, ".observedGeneration") && len(changed) > 1 })
	}
	return slices.Compact(changed), r.masks.Fields(is)
}

func within(fields []outcome.Field, path string) []outcome.Field {
	return slices.DeleteFunc(fields, func(field outcome.Field) bool { return !outcome.Within(field.Path, path) })
}

// dryRun returns what a write would leave, with the resource version that it starts from, or nil if it would fail.
func dryRun(w operator.Write) *unstructured.Unstructured {
	request := w.HTTP.Clone(w.HTTP.Context())
	request.Body = io.NopCloser(bytes.NewReader(faults.Body(w.HTTP)))
	request.Header.Set("Accept", runtime.ContentTypeJSON)
	query := request.URL.Query()
	query.Set("dryRun", metav1.DryRunAll)
	request.URL.RawQuery = query.Encode()
	response, err := w.Next.RoundTrip(request) //nolint:bodyclose // ReadBody closes it.
	if err != nil {
		return nil
	}
	body, err := kube.ReadBody(response)
	after := &unstructured.Unstructured{}
	if err != nil || response.StatusCode >= http.StatusMultipleChoices || after.UnmarshalJSON(body) != nil {
		return nil
	}
	return after
}

func fieldsOf(object *unstructured.Unstructured) []outcome.Field {
	encoded, _ := object.MarshalJSON() // It has come from JSON.
	return outcome.FieldsOf(encoded)
}
