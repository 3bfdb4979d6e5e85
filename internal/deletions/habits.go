package deletions

import (
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/cure"
)

// A Habit is something that a test did which works under plain envtest, but not with a real
// garbage collector. An example is giving an object an owner with a made-up UID.
type Habit struct {
	// About is the garbage collector's action that revealed the habit.
	About       Action
	Cause, Cure string
	// OftenHarmless is set if the caller may well have expected its request to fail, as in
	// a tear-down or an operator's retry.
	OftenHarmless bool

	kind habitKind
	at   time.Time
}

type habitKind int

const (
	habitInventedOwner habitKind = iota
	habitOwnerElsewhere
	habitReusedName
	habitLateDelete
	habitLateStrip
)

func (h Habit) String() string { return h.About.Object() + ": " + h.Cause }

const (
	withoutControllers = "KCM_CONTROLLERS=none turns the collector off, as in plain envtest"
	// halfDeleted is the advice for a test that wants to inspect an object which the
	// garbage collector removes first.
	halfDeleted     = "to look at it half-deleted, " + cure.HoldHalfDeleted
	waitBeforeReuse = "before reusing the name, " + cure.WaitByUID
	waitInstead     = "if a helper strips that finalizer, " + cure.WaitForOwner
)

func collectorDid(action Action) string {
	if action.Verb == Deleted {
		return "the garbage collector deleted it"
	}
	return "the garbage collector removed an owner reference from it"
}

func inventedOwner(action Action, owner metav1.OwnerReference) Habit {
	return Habit{
		About: action, kind: habitInventedOwner,
		Cause: fmt.Sprintf("%s, because %s never existed", collectorDid(action), describeOwner(owner)),
		Cure:  "create a real owner first and use its UID, as controllerutil.SetControllerReference does; " + withoutControllers,
	}
}

func ownerElsewhere(action Action, owner metav1.OwnerReference, namespace string) Habit {
	return Habit{
		About: action, kind: habitOwnerElsewhere,
		Cause: fmt.Sprintf("%s, because an owner reference cannot reach %s in namespace %s", collectorDid(action), describeOwner(owner), namespace),
		Cure:  "put both objects in one namespace, or use a cluster-scoped owner, or a label and a finalizer",
	}
}

func reusedName(action Action, owner metav1.OwnerReference) Habit {
	return Habit{
		About: action, kind: habitReusedName,
		Cause: fmt.Sprintf("the garbage collector deleted it, because %s was deleted, and a successor of the same name does not inherit it", describeOwner(owner)),
		Cure:  waitBeforeReuse,
	}
}

func lateDelete(action Action) Habit {
	return Habit{
		About: action, kind: habitLateDelete, OftenHarmless: true,
		Cause: "a delete got NotFound, because the garbage collector had already deleted it: " + action.Reason,
		Cure:  "do not delete dependents by hand; " + cure.WaitForChildren + "; " + withoutControllers,
	}
}

func lateStrip(action Action, notFound bool) Habit {
	return Habit{
		About: action, kind: habitLateStrip, OftenHarmless: !notFound,
		Cause: "a write failed, because the garbage collector had already removed its finalizer " + action.Reason,
		Cure:  waitInstead + "; " + halfDeleted,
	}
}
