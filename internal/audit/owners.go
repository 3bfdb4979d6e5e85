package audit

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// An OwnerFinder looks for an owner in every namespace. The result has the owner's kind
// and, if the owner was found in a namespace, that namespace.
type OwnerFinder func(metav1.OwnerReference) (kube.Object, error)

// A collected is a dependent that the garbage collector deleted because its owner really
// had been deleted.
type collected struct {
	dependent Action
	owner     metav1.OwnerReference
	at        time.Time
}

// addForOwners records an action that the garbage collector took because the given owners
// are missing or being deleted. It also records any habit that led to the action.
func (a *actions) addForOwners(e *event, action Action, owners []metav1.OwnerReference, suffix string) {
	var reasons []string
	var habits []Habit
	for _, owner := range owners {
		state := "does not exist"
		_, waiting := a.foreground.get(owner.UID)
		namespace, existed := a.locate(owner, action.Namespace, waiting)
		gone, deleted := a.history.deleted.get(owner.UID)
		reusedAt, reused := a.history.successor(gone)
		switch {
		case waiting:
			state, action.foreground = "is being deleted in the foreground", true
		case namespace != "" && namespace != action.Namespace:
			state = fmt.Sprintf("is in another namespace, %s", namespace)
			habits = append(habits, ownerElsewhere(action, owner, namespace))
		case !existed:
			action.invented = true
			habits = append(habits, inventedOwner(action, owner))
		case !deleted || action.Verb != Deleted || a.history.madeByController(action.ref()):
		case reused && reusedAt.Before(e.StageTimestamp):
			habits = append(habits, reusedName(action, owner))
		default:
			action.owner = gone
			a.collected.put(gone.ref, collected{dependent: action, owner: owner, at: e.StageTimestamp})
		}
		reasons = append(reasons, fmt.Sprintf("%s %s", describeOwner(owner), state))
	}
	action.Reason = cmp.Or(strings.Join(reasons, "; "), "none of its owners remains") + suffix
	a.addWithHistory(action)
	for _, habit := range habits {
		a.record.addHabit(habit)
	}
}

func describeOwner(owner metav1.OwnerReference) string {
	return fmt.Sprintf("owner %s (UID %s)", kube.OwnerName(owner), printable.Name(string(owner.UID)))
}

// locate returns the namespace that an owner is or was in, if that is known, and
// whether it may ever have existed.
func (a *actions) locate(owner metav1.OwnerReference, expected string, waiting bool) (namespace string, existed bool) {
	if !serverUID.MatchString(string(owner.UID)) {
		return "", false
	}
	gone, deleted := a.history.deleted.get(owner.UID)
	if deleted || waiting {
		return gone.ref.Namespace, true
	}
	found, searched := a.found.get(owner.UID)
	if !searched {
		var err error
		if found, err = a.findOwner(owner); err != nil {
			return "", true
		}
		a.found.put(owner.UID, found)
	}
	// The search has read more of the log, so check again: the owner may have just been deleted.
	gone, deleted = a.history.deleted.get(owner.UID)
	ref := objectRef{APIGroup: found.Kind.Group, Resource: found.Kind.Resource, Name: owner.Name}
	if found.Kind.Namespaced {
		ref.Namespace = expected
	}
	return cmp.Or(found.Namespace, gone.ref.Namespace), found.Namespace != "" || deleted || a.history.mayHaveBeenDeleted(ref)
}

// observeCreate detects the reuse of an owner's name in the case that addForOwners cannot see: the
// new owner's create began before the old owner's dependent was deleted, but ended after.
func (a *actions) observeCreate(e *event) {
	if last, found := a.collected.get(e.ObjectRef); found && !e.byController() && e.RequestReceivedTimestamp.Before(last.at) {
		a.record.addHabit(reusedName(last.dependent, last.owner))
	}
}
