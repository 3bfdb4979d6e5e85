package deletions

import (
	"fmt"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/cure"
)

// A Habit is something that a test did which works under plain envtest, but not with a real
// garbage collector. An example is giving an object an owner with a made-up UID. The zero value is none.
type Habit struct{ Text, Cure string }

const (
	withoutControllers = "KCM_CONTROLLERS=none turns the collector off, as in plain envtest"
	halfDeleted        = "to look at it half-deleted, " + cure.HoldHalfDeleted
	notByHand          = "do not delete dependents by hand, or use them once their owner is deleted; " + cure.WaitForChildren
	waitBeforeReuse    = "before reusing the name, " + cure.WaitByUID
	waitInstead        = "if a helper strips that finalizer, " + cure.WaitForOwner
	noHeir             = "a successor of the same name does not inherit the old owner's dependents"
)

func newHabit(a *Action, because, cure string) Habit {
	did := "deleted it"
	if a.Verb != Deleted {
		did = "removed an owner reference from it"
	}
	return Habit{Text: fmt.Sprintf("%s: the garbage collector %s, because %s", a.Ref(), did, because), Cure: cure}
}

func inventedOwner(a *Action, owner metav1.OwnerReference) Habit {
	return newHabit(a, describeOwner(owner)+" never existed",
		"create a real owner first and use its UID, as controllerutil.SetControllerReference does; "+withoutControllers)
}

func ownerElsewhere(a *Action, owner metav1.OwnerReference, namespace string) Habit {
	return newHabit(a, fmt.Sprintf("an owner reference cannot reach %s in namespace %s", describeOwner(owner), namespace),
		"put both objects in one namespace, or use a cluster-scoped owner, or a label and a finalizer")
}

func reusedName(a *Action) Habit { return newHabit(a, a.Reason+", and "+noHeir, waitBeforeReuse) }

// Cure returns advice for a test that still wanted the object, or "". It depends on why the garbage
// collector acted, and not on how the test came to notice.
func (a Action) Cure() string {
	switch {
	case a.Actor != collectorActor:
		return ""
	case a.Habit.Cure != "":
		return a.Habit.Cure
	case a.Verb == FinalizerRemoved:
		return waitInstead + "; " + halfDeleted
	case a.ownerReplaced:
		return noHeir + "; " + waitBeforeReuse
	case a.foreground:
		return notByHand + "; if a helper strips foregroundDeletion, " + cure.WaitForOwner + "; " + halfDeleted
	default:
		return notByHand + "; " + halfDeleted + "; " + withoutControllers
	}
}

// surprising reports whether a test is unlikely to have expected the action. A dependent that simply
// follows its owner is what most tests wait for.
func (a Action) surprising() bool {
	return a.Actor == collectorActor && (a.Habit.Cure != "" || a.Verb == FinalizerRemoved || a.ownerReplaced || a.foreground)
}
