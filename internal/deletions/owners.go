package deletions

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/recent"
)

// A request that got NotFound waits for the search that explains it. So searches are limited in
// time and in rate, and suspended for a while after one times out.
const (
	searchPatience    = 2 * time.Second
	searchesPerSecond = 20
	searchBurst       = 40
	searchPause       = 10 * time.Second
)

// An OwnerFinder looks for an owner in every namespace.
type OwnerFinder func(context.Context, metav1.OwnerReference) (kube.OwnerSearch, error)

// FindNoOwner is the OwnerFinder for a caller that has no use for the reasons of deletions.
func FindNoOwner(context.Context, metav1.OwnerReference) (kube.OwnerSearch, error) {
	return kube.OwnerSearch{}, errors.ErrUnsupported
}

// owners is what a Record knows of the owners that the garbage collector has acted for.
type owners struct {
	// foreground holds those that it saw in foreground deletion, waiting for their dependents.
	foreground recent.Map[types.UID, bool]
	// found holds the results of searches.
	found recent.Map[types.UID, kube.OwnerSearch]
	// inquiries are the actions whose reasons wait for a search, oldest first.
	inquiries []*inquiry
	inquired  chan struct{}
}

func newOwners() owners { return owners{inquired: make(chan struct{}, 1)} }

// An inquiry is an action that the garbage collector took because some owners are missing or
// being deleted.
type inquiry struct {
	action *Action
	owners []metav1.OwnerReference
	// suffix ends the action's reason.
	suffix string
}

// addForOwners records an action, and publishes it once its owners have been accounted for.
func (r *Record) addForOwners(action Action, owners []metav1.OwnerReference, suffix string) {
	action.Reason = "none of its owners remains" + suffix
	q := &inquiry{action: r.keep(action), owners: owners, suffix: suffix}
	if !slices.ContainsFunc(owners, r.needsSearch) {
		r.conclude(q)
		return
	}
	r.owners.inquiries = append(r.owners.inquiries, q)
	select {
	case r.owners.inquired <- struct{}{}:
	default:
	}
}

// needsSearch reports whether only a search can tell if an owner is elsewhere, or never existed,
// or whether a test has reused its name.
func (r *Record) needsSearch(owner metav1.OwnerReference) bool {
	_, waiting := r.owners.foreground.Get(owner.UID)
	gone, deleted := r.history.deleted.Get(owner.UID)
	heir, reused := r.history.successor(gone)
	_, searched := r.owners.found.Get(owner.UID)
	return serverUID.MatchString(string(owner.UID)) && !waiting && !searched && (!deleted || reused && !heir.marked)
}

// searchOwners concludes the inquiries, until lifetime ends. It holds no lock during a search.
func (r *Record) searchOwners(lifetime context.Context, find OwnerFinder) {
	budget := rate.NewLimiter(searchesPerSecond, searchBurst)
	var timedOut time.Time
	for lifetime.Err() == nil {
		unknown, pending := r.firstInquiry()
		if !pending {
			select {
			case <-r.owners.inquired:
			case <-lifetime.Done():
			}
			continue
		}
		found := map[types.UID]kube.OwnerSearch{}
		for _, owner := range unknown {
			if time.Since(timedOut) < searchPause || !budget.Allow() {
				break
			}
			ctx, cancel := context.WithTimeout(lifetime, searchPatience)
			if o, err := find(ctx, owner); err == nil {
				found[owner.UID] = o
			} else if ctx.Err() != nil {
				timedOut = time.Now()
			}
			cancel()
		}
		r.answerFirstInquiry(found)
	}
}

// firstInquiry returns the owners that the oldest inquiry needs a search for, if there is an inquiry.
func (r *Record) firstInquiry() (unknown []metav1.OwnerReference, pending bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.owners.inquiries) == 0 {
		return nil, false
	}
	known := func(owner metav1.OwnerReference) bool { return !r.needsSearch(owner) }
	return slices.DeleteFunc(slices.Clone(r.owners.inquiries[0].owners), known), true
}

// answerFirstInquiry reads the audit log first, because an owner that was not found may
// just have been deleted.
func (r *Record) answerFirstInquiry(found map[types.UID]kube.OwnerSearch) {
	defer r.current()()
	for uid, o := range found {
		r.owners.found.Put(uid, o)
	}
	r.concludeFirstInquiry()
	r.explainMisses()
}

func (r *Record) concludeFirstInquiry() {
	r.conclude(r.owners.inquiries[0])
	r.owners.inquiries = r.owners.inquiries[1:]
}

// conclude gives an action its reason, and publishes it with any habit that led to it.
func (r *Record) conclude(q *inquiry) {
	action := q.action
	var reasons []string
	for _, owner := range q.owners {
		state := "does not exist"
		_, waiting := r.owners.foreground.Get(owner.UID)
		namespace, existed := r.locate(owner, action.Namespace)
		gone, deleted := r.history.deleted.Get(owner.UID)
		action.trigger = gone
		switch {
		case waiting:
			state, action.foreground = "is being deleted in the foreground", true
		case namespace != "" && namespace != action.Namespace:
			state = fmt.Sprintf("is in another namespace, %s", namespace)
			action.Habit = ownerElsewhere(action, owner, namespace)
		case !existed:
			action.Habit = inventedOwner(action, owner)
		case deleted && action.Verb == Deleted && !r.history.madeByController(action.Ref()):
			search, _ := r.owners.found.Get(owner.UID)
			action.owner, action.heirUnowned = gone, search.UnownedNamesake
		}
		reasons = append(reasons, fmt.Sprintf("%s %s", describeOwner(owner), state))
	}
	if len(reasons) > 0 {
		action.Reason = strings.Join(reasons, "; ") + q.suffix
	}
	r.publish(action)
	if action.Habit != (Habit{}) {
		r.tell(action)
	} else if heir, reused := r.history.successor(action.owner); reused && r.polls.ReadSince(action.Ref(), heir.at) {
		r.checkReuse(action)
	}
}

func describeOwner(owner metav1.OwnerReference) string {
	return fmt.Sprintf("owner %s (UID %s)", kube.OwnerName(owner), printable.Name(string(owner.UID)))
}

// locate returns the namespace that an owner is or was in, if that is known, and
// whether it may ever have existed.
func (r *Record) locate(owner metav1.OwnerReference, expected string) (namespace string, existed bool) {
	if !serverUID.MatchString(string(owner.UID)) {
		return "", false
	}
	gone, deleted := r.history.deleted.Get(owner.UID)
	found, searched := r.owners.found.Get(owner.UID)
	if deleted || !searched || found.Namespace != "" {
		return cmp.Or(gone.ref.Namespace, found.Namespace), true
	}
	ref := audit.Ref{APIGroup: found.Kind.Group, Resource: found.Kind.Resource, Name: owner.Name}
	if found.Kind.Namespaced {
		ref.Namespace = expected
	}
	return "", r.incomplete != nil || r.history.mayHaveBeenDeleted(ref)
}
