package sweep

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const (
	// firstPatience limits a request at the start of a Reset. The limit grows with the time taken,
	// so a request that hangs is soon tried again, and one that is only slow gets through.
	firstPatience = 2 * time.Second

	// Nothing signals that a change has taken effect, so Reset stays for a while after these.
	// cacheLag is for the API server's admission to see a changed object.
	cacheLag = 100 * time.Millisecond
	// reactionTime is for a controller to act on a restored workload, or on an owner that has gone.
	reactionTime = time.Second
	// policyRefresh is for admission policies, which the API server reloads only once a second.
	policyRefresh = 1200 * time.Millisecond
)

// Reset makes the cluster match the baseline. It removes every other object, undoes the changes to
// the kept ones, and brings back those that were deleted. It leaves to the control plane what that
// maintains, and to controllers what they make for kept objects.
func (s *Sweeper) Reset(ctx context.Context, baseline *Baseline) error {
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	r := newReset(s, baseline)
	err := r.run(ctx)
	if r.releaseCollector != nil {
		if failure := r.releaseCollector(ctx); err == nil {
			err = failure
		}
	}
	return err
}

// A reset is one call of Reset.
type reset struct {
	*Sweeper
	// Each pass renews the planner's entries and API.
	planner
	objects tracker
	began   time.Time
	// releaseCollector is set once the garbage collector is held.
	releaseCollector func(context.Context) error
	// left is the work that the last pass found, and obstacle is what blocked the last pass that
	// the deadline did not cut short.
	left     plan
	obstacle error
	// cleared is set if the pass found nothing to remove.
	cleared bool

	// mu guards what follows, because a pass works on many objects at once.
	mu sync.Mutex
	// Reset ends no sooner than quietUntil. Before admittedAt, it changes nothing but admission.
	quietUntil, admittedAt time.Time
	// written holds the kept objects that have been written.
	written  sets.Set[name]
	restores map[types.UID]int
	// loosened holds the names of the CRDs that have been loosened.
	loosened sets.Set[string]
}

func newReset(s *Sweeper, baseline *Baseline) *reset {
	return &reset{
		Sweeper: s, began: time.Now(), restores: map[types.UID]int{}, written: sets.New[name](), loosened: sets.New[string](),
		planner: planner{baseline: baseline, status: s.Status, provided: s.Nodes.Provides, removed: map[litter]sets.Set[types.UID]{}},
		objects: baseline.beginReset(s),
	}
}

func (r *reset) run(ctx context.Context) error {
	err := kube.Poll(ctx, func() (bool, error) {
		done, obstacle := r.pass(ctx)
		if ctx.Err() == nil {
			r.obstacle = obstacle
		}
		return done, nil
	})
	if err != nil {
		return fmt.Errorf("reset did not finish: %w:\n  %s", err, strings.Join(unfinished(r.left, r.obstacle), "\n  "))
	}
	// What is pending now is a change that has been left to a running controller, for the next Reset to try.
	r.baseline.noteMatch(r.objects.since, slices.Concat(r.objects.watched, r.objects.pending))
	// This comes last, since a test's webhook or policy could have refused it.
	return r.Nodes.Restore(ctx)
}

func (r *reset) patient(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, firstPatience+time.Since(r.began))
}

// pass takes the next step for each object that differs from the baseline. It reports whether
// there was none.
func (r *reset) pass(ctx context.Context) (done bool, _ error) {
	found, err := r.look(ctx)
	if err != nil {
		return false, err
	}
	p := r.plan(found)
	if len(found.Failed) == 0 || len(p.objects()) > 0 {
		r.left = p
	}
	r.cleared = len(p.remove)+len(p.disown) == 0
	r.objects.advance(found, p.objects())
	if found.complete && len(found.Failed) == 0 {
		r.objects.watched = p.made
	}
	if err := r.protect(p); err != nil {
		return false, err
	}

	var errs []error
	for _, failed := range found.Failed {
		errs = append(errs, failed, r.loosenUnwanted(ctx, failed.Kind))
	}
	// A test's webhooks and policies go first, because they could refuse or hold up the rest.
	err = r.carryOut(ctx, p.only(isAdmission))
	if err == nil && time.Now().After(r.admittedAt) {
		err = r.carryOut(ctx, p.only(func(o kube.Object) bool { return !isAdmission(o) }))
	}
	err = errors.Join(append(errs, err, r.awaitKinds())...)
	settled := found.complete && !r.objects.suspicious && found.began.After(r.quietUntil)
	return settled && r.cleared && len(p.recreate) == 0 && err == nil, err
}

func (r *reset) look(ctx context.Context) (view, error) {
	ctx, cancel := r.patient(ctx)
	defer cancel()
	var err error
	r.entries, err = r.baseline.current()
	if err != nil {
		return view{}, err
	}
	r.api, err = r.Client.Discover(ctx)
	if err != nil {
		return view{}, err
	}
	return r.objects.look(ctx, r.api, r.Writes.Works(ctx, r.Client)), nil
}

// protect keeps the objects of the baseline from being lost along with others.
func (r *reset) protect(p plan) error {
	lostOwners := r.entries.hasDependents(kube.UIDs(p.lost))
	// The audit log does not say what has gone with a namespace or a CRD, or is about to go with an owner.
	if lostOwners || slices.ContainsFunc(p.lost, holdsObjects) {
		r.objects.suspicious = true
	}
	if len(p.disown) > 0 {
		r.stayFor(reactionTime)
	}
	// A running operator may set a reference again after it has been removed. It stops doing so only
	// once the owner is gone, and by then the garbage collector would have acted.
	if r.releaseCollector != nil || !lostOwners && len(p.disown) == 0 {
		return nil
	}
	release, err := r.HoldCollector()
	if err != nil {
		return err
	}
	r.releaseCollector = release
	return nil
}

func holdsObjects(o kube.Object) bool { return o.Kind.Is("namespaces") || o.Kind.Is(kube.CRDResource) }

// awaitKinds returns an error until every kept CRD that Reset has written is served again.
func (r *reset) awaitKinds() error {
	for key := range r.written {
		e := r.entries[key]
		if kind, served := kindDefinedBy(e); served && !r.api.Serves(kind) {
			r.objects.suspicious = true
			return fmt.Errorf("%s: its kind is not served yet", e.Object)
		}
	}
	return nil
}

// kindDefinedBy returns the kind of an entry that is a CRD, and whether that serves any version.
func kindDefinedBy(e entry) (schema.GroupVersionKind, bool) {
	var crd apiextensionsv1.CustomResourceDefinition
	if !e.Kind.Is(kube.CRDResource) || json.Unmarshal(e.content, &crd) != nil {
		return schema.GroupVersionKind{}, false
	}
	kind := kube.KindOf(&crd)
	return kind.GroupKind().WithVersion(kind.Version), kind.Version != ""
}

func (r *reset) carryOut(ctx context.Context, p plan) error {
	forEach := func(objects []kube.Object, do func(context.Context, kube.Object) error) error {
		return kube.ForEach(objects, func(o kube.Object) error {
			ctx, cancel := r.patient(ctx)
			defer cancel()
			return do(ctx, o)
		})
	}
	disownErr := forEach(p.disown, func(ctx context.Context, o kube.Object) error {
		return r.Client.SetOwners(ctx, o, o.OwnerReferences, metav1.PatchOptions{})
	})
	// If that is refused for good, the owner must stay, or the kept object would follow it.
	refused := disownErr != nil && !apierrors.IsConflict(disownErr)
	inUse := sets.New[string]()
	for _, o := range p.remove {
		inUse.Insert(crdName(o.Kind).Name)
	}
	isInUse := func(o kube.Object) bool { return o.Kind.Is(kube.CRDResource) && inUse.Has(o.Name) }
	// A CRD that is deleted before its objects takes five seconds to notice that they have gone.
	remove := kube.Filter(p.remove, func(o kube.Object) bool { return !isInUse(o) && (!refused || !p.ownersGoing.Has(o.UID)) })
	inspect := kube.Filter(p.inspect, func(o kube.Object) bool { return !isInUse(o) || !r.loosened.Has(o.Name) })
	r.noteRemoved(remove)
	return errors.Join(disownErr, forEach(remove, r.remove), forEach(inspect, r.restore), forEach(p.recreate, r.recreate))
}

// noteWrite has Reset stay until a write to an object has taken effect.
func (r *reset) noteWrite(o kube.Object) {
	lag := cacheLag
	if o.Kind.IsWorkload() {
		lag = reactionTime
	} else if isAdmission(o) && strings.Contains(o.Kind.Name, "AdmissionPolicy") {
		lag = policyRefresh
	}
	r.stayFor(lag)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.written.Insert(nameOf(o))
	if until := time.Now().Add(lag); isAdmission(o) && until.After(r.admittedAt) {
		r.admittedAt = until
	}
}

func (r *reset) stayFor(lag time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if until := time.Now().Add(lag); until.After(r.quietUntil) {
		r.quietUntil = until
	}
}
