package report

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/explain"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// exportedCauses is how many terminating objects an export explains.
const exportedCauses = 10

// NoteWait takes the outcome of a wait for deletion, for Terminating to cover what scopes leaves out.
func (b *Builder) NoteWait(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if stuck := (explain.StuckError{}); errors.As(err, &stuck) && b.Foreign {
		b.timedOut = append(b.timedOut, stuck.Explained...)
	}
}

// Terminating lists every object that is being deleted, and explains the first few. For one that a
// wait has timed out on, it reuses the explanation, because a new one could require listing every kind.
func (b *Builder) Terminating(ctx context.Context) (lines []string, _ error) {
	listing, err := b.list(ctx, b.scopes()...)
	if err != nil {
		return nil, err
	}
	described := sets.New[types.UID]()
	describe := func(o kube.Object, why func() string) {
		if described.Has(o.UID) {
			return
		}
		lines = append(lines, fmt.Sprintf("%s, finalizers %q", o, o.Finalizers))
		if described.Insert(o.UID).Len() <= exportedCauses {
			lines = append(lines, why())
		}
	}
	for _, o := range kube.Filter(listing.Objects, kube.Object.Terminating) {
		describe(o, func() string { return b.Explain(ctx, o) })
	}
	for _, failed := range listing.Failed {
		lines = append(lines, failed.Error())
	}
	b.mu.Lock()
	timedOut := slices.Clone(b.timedOut)
	b.mu.Unlock()
	for _, known := range slices.Backward(timedOut) {
		o, exists, err := b.Client.Get(ctx, known.Kind, known.Namespace, known.Name, known.UID)
		if err != nil {
			return nil, err
		}
		if exists {
			describe(o, func() string { return known.Why })
		}
	}
	return lines, nil
}
