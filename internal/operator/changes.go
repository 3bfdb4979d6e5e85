package operator

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/faults"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/scope"
)

const (
	keptVersions = 8
	keptChildren = 64
	trailMemory  = time.Minute
	// trailGap allows for a loop whose reconciles are slow, or wait behind many others.
	trailGap = 10 * time.Second
)

// A Trail holds the latest changes to an object. That of an object with no name holds the operator's
// creations of a kind in a namespace.
type Trail struct {
	Object kube.Object
	// Count is how many changes there have been without a rest.
	Count    int
	Versions []*Version
}

// A Version is one state of an object.
type Version struct {
	ResourceVersion string
	// Controller is the one that wrote it, or "" if it was not the operator.
	Controller string
	at         time.Time
}

func (t *Trail) last() time.Time { return t.Versions[len(t.Versions)-1].at }

// version returns a version of an object, which it adds if it is new. The caller must hold the lock.
func (o *Operator) version(object kube.Object, resourceVersion string) *Version {
	now := time.Now()
	if now.Sub(o.trailsTidied) > trailMemory {
		o.trailsTidied = now
		maps.DeleteFunc(o.trails, func(_ audit.Ref, t *Trail) bool { return now.Sub(t.last()) > trailMemory })
	}
	t := o.trails[audit.RefOf(object)]
	if t == nil {
		t = &Trail{Object: object}
		o.trails[audit.RefOf(object)] = t
	}
	if i := slices.IndexFunc(t.Versions, func(v *Version) bool { return v.ResourceVersion == resourceVersion }); i >= 0 {
		return t.Versions[i]
	}
	if t.Count > 0 && now.Sub(t.last()) > trailGap {
		t.Count = 0
	}
	t.Count++
	t.Versions = append(t.Versions[max(0, len(t.Versions)-keptVersions):], &Version{ResourceVersion: resourceVersion, at: now})
	return t.Versions[len(t.Versions)-1]
}

// noteSeen notes a change that an informer has seen.
func (m *Manager) noteSeen(kind kube.Kind, seen metav1.Object) {
	object := kube.Named(kind, seen.GetNamespace(), seen.GetName())
	if audit.RefOf(object).Chatter() {
		return
	}
	m.operator.mu.Lock()
	defer m.operator.mu.Unlock()
	m.operator.version(object, seen.GetResourceVersion())
	// A reconciler may have a client of its own. Then only this shows that a timer has led to a change.
	request := reconcile.Request{NamespacedName: types.NamespacedName{Namespace: object.Namespace, Name: object.Name}}
	for _, c := range m.controllers {
		if r := c.records[request]; r != nil && !r.Timed.IsZero() && c.own == kind {
			r.noteChange()
		}
	}
}

// noteWrite notes a write that began at a time, and has succeeded with a response.
func (m *Manager) noteWrite(ctx context.Context, request faults.Request, response metav1.PartialObjectMetadata, began time.Time) {
	kind := kube.Kind{GroupVersionResource: request.GroupResource().WithVersion(request.Version), Name: response.Kind}
	object := kube.Named(kind, request.Namespace, cmp.Or(request.Name, response.Name))
	o := m.operator
	o.mu.Lock()
	defer o.mu.Unlock()
	callers, writer := m.callers(ctx), ""
	if len(callers) > 0 {
		writer = callers[0].controller.name
	}
	switch {
	case request.Verb == "delete" && response.ResourceVersion == "":
	// This is a review, which is not stored, or a collection, which may have been empty.
	case response.ResourceVersion == "", request.Verb == "deletecollection":
		return
	default:
		version := o.version(object, response.ResourceVersion)
		// A write that changes nothing returns the version that was there before.
		if version.at.Before(began) {
			return
		}
		version.Controller = writer
	}
	if request.Verb == "create" {
		o.version(kube.Named(kind, request.Namespace, ""), response.ResourceVersion).Controller = writer
	}
	for _, r := range callers {
		r.noteChange()
		r.wroteSpec = r.wroteSpec || request.Subresource != "status"
	}
	if len(callers) == 1 && callers[0].isParentOf(request, response) {
		callers[0].adopt(object)
	}
}

func (r *record) isParentOf(request faults.Request, child metav1.PartialObjectMetadata) bool {
	owned := slices.ContainsFunc(child.OwnerReferences, func(owner metav1.OwnerReference) bool { return owner.Name == r.request.Name })
	return request.Verb == "create" || owned && request.Verb != "delete"
}

// adopt notes a child. The caller must hold the lock.
func (r *record) adopt(child kube.Object) {
	if r.children == nil {
		r.children = map[audit.Ref]kube.Object{}
	}
	if len(r.children) < keptChildren {
		r.children[audit.RefOf(child)] = child
		r.controller.manager.operator.childChanged[audit.RefOf(child)] = time.Time{}
	}
}

// Observe implements audit.Observer. It notes changes to children, which no informer may be watching.
func (o *Operator) Observe(e *audit.Event) {
	if tap := o.Tap(); tap != nil {
		tap.Observe(e)
	}
	// An owner has no need to hear that its children are deleted along with it.
	if !e.Changes() || e.User.Username == kube.CollectorUser || e.ByNamespaceController() || e.Deletes() && e.User.Username == kube.OwnUser {
		return
	}
	ref := e.ObjectRef
	ref.Subresource = ""
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, isChild := o.childChanged[ref]; isChild {
		o.childChanged[ref] = e.StageTimestamp
	}
}

// Break implements audit.Observer.
func (*Operator) Break(error) {}

// Churning returns the objects within a scope that keep changing, and have done so since a time. The
// busiest comes first.
func (o *Operator) Churning(ctx context.Context, covers scope.Func, since time.Time) (trails []Trail) {
	const fewestChanges = 4
	o.locked(func() {
		for _, t := range o.trails {
			if t.Count >= fewestChanges && t.last().After(since) {
				trails = append(trails, Trail{Object: t.Object, Count: t.Count, Versions: slices.Clone(t.Versions)})
			}
		}
	})
	// An informer may see a version before its writer has the response.
	o.awaitWrites(ctx)
	o.locked(func() {
		for _, t := range trails {
			for i, version := range t.Versions {
				t.Versions[i] = ptr.To(*version)
			}
		}
	})
	slices.SortFunc(trails, func(a, b Trail) int { return cmp.Compare(b.Count, a.Count) })
	return slices.DeleteFunc(trails, func(t Trail) bool { return !covers(scope.Home(t.Object.Namespace, t.Object.Name)) })
}

// awaitWrites gives the writes that have begun a moment to be noted.
func (o *Operator) awaitWrites(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	var begun []chan struct{}
	o.locked(func() { begun = slices.Collect(maps.Keys(o.writing)) })
	for _, noted := range begun {
		select {
		case <-noted:
		case <-ctx.Done():
		}
	}
}

// beginWrite makes awaitWrites wait until end is called.
func (o *Operator) beginWrite() (end func()) {
	noted := make(chan struct{})
	o.locked(func() { o.writing[noted] = true })
	return func() {
		o.locked(func() { delete(o.writing, noted) })
		close(noted)
	}
}
