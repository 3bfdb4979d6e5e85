package nodes

import (
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
	"github.com/kcmenv/envtest-kcm/internal/track"
)

// A watch is one of the simulator's, and how far it has got.
type watch struct {
	list func(context.Context) (runtime.Object, error)
	seen track.Seen
}

// Work is something that the simulation has yet to do.
type Work struct {
	// Object names what it is about.
	Object string
	// Timer is what it waits for, or nil if it is being done now.
	Timer *track.Timer
}

func (s *simulator) Pending(ctx context.Context, covers scope.Func) (pending []Work, _ error) {
	// A watch queues its tasks before it counts an object as seen, so the watches come first.
	for _, w := range s.watches {
		list, err := w.list(ctx)
		if err != nil {
			return nil, err
		}
		listed, err := track.VersionsOf(list)
		if err != nil {
			return nil, err
		}
		missed := w.seen.Missed(listed)
		if i := slices.IndexFunc(missed, func(o types.NamespacedName) bool { return covers(scope.Home(o.Namespace, o.Name)) }); i >= 0 {
			return []Work{{Object: kube.QualifiedName(missed[i].Namespace, missed[i].Name)}}, nil
		}
	}
	for t, state := range s.queue.States() {
		if !covers(scope.Home(t.namespace, t.name)) {
			continue
		}
		work := Work{Object: t.kind}
		if t.name != "" {
			work.Object += " " + kube.QualifiedName(t.namespace, t.name)
		}
		if !state.Queued && !state.Running {
			work.Timer = state.Timer
		}
		pending = append(pending, work)
	}
	return pending, nil
}
