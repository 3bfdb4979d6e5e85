package writes

import (
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// garbage tracks the writes that concern the garbage collector.
type garbage struct {
	likely, possible time.Time
	// inUse holds the kinds to which a write has begun since their CRD was last created.
	inUse sets.Set[schema.GroupResource]
}

func newGarbage() garbage {
	never := time.Unix(0, 0)
	return garbage{likely: never, possible: never, inUse: sets.New[schema.GroupResource]()}
}

func (g *garbage) observe(e *audit.Event, now time.Time) {
	ref := e.ObjectRef
	if e.Writes() {
		g.inUse.Insert(ref.GroupResource())
	}
	switch {
	case !e.Succeeded(), e.DryRun, ref.Subresource == "status":
	case ref.Is(kube.CRDResource):
		defined := schema.ParseGroupResource(ref.Name)
		if e.Creates() {
			g.inUse.Delete(defined)
		} else if e.Deletes() && g.inUse.Has(defined) {
			g.likely = now
		}
	case e.Creates() && !e.ByControlPlane():
		g.possible = now
	case e.Deletes(), e.Writes() && e.Verb != "create" && !e.ByControlPlane():
		g.likely = now
	}
}

// InUse returns the kinds to which a write has begun since their CRD was created.
func (x *Index) InUse() sets.Set[schema.GroupResource] {
	defer x.current()()
	return x.garbage.inUse.Clone()
}

// LastGarbage returns when the garbage collector may last have been given work, according to the
// events read so far. likely is the time of the last delete or update. possible is the time of the
// last create, which gives it work only if the new object's owner is missing.
func (x *Index) LastGarbage() (likely, possible time.Time) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.garbage.likely, x.garbage.possible
}
