package deletions

import (
	"fmt"
	"time"

	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit"
)

// These are the values of Action.Verb.
const (
	Deleted          = "deleted"
	FinalizerRemoved = "finalizer removed"
	OwnerRemoved     = "owner reference removed"
)

const (
	collectorActor = "garbage collector"
	namespaceActor = "namespace controller"
)

// NamespaceEmpty is the reason for finalizing a namespace.
const NamespaceEmpty = `"kubernetes": the namespace is empty`

// NamespaceDeleted returns the reason for deleting a namespace's contents.
func NamespaceDeleted(namespace string) string {
	return fmt.Sprintf("namespace %s is being deleted", namespace)
}

// An Action is something that was done to an object to complete a deletion.
type Action struct {
	// ID is unique within a Record.
	ID              int
	Actor, Verb     string
	Resource        schema.GroupResource
	Namespace, Name string
	// Reason is "" if it is not known.
	Reason string

	// NeverStarted is set for a pod or a workload whose status nobody had written.
	NeverStarted bool
	// Habit is set if one has led to the action, and Miss if a test's request has failed because of it.
	Habit Habit
	Miss  Miss

	at     time.Time
	uid    types.UID
	labels labels.Set
	// trigger is the deletion that led to the garbage collector's action: the owner's, or the object's own.
	trigger deletion
	// asked is when the object's namespace was deleted, if that is the reason for the action.
	asked time.Time
	// owner is the deletion of the object's owner, if that is the reason for the action.
	owner deletion
	// foreground is set if the owner is in foreground deletion, and ownerReplaced if a new object
	// had the owner's name when a test last came for the object.
	foreground, ownerReplaced bool
	// heirUnowned is set if a search has found such a new object, and that it has no owner of its own.
	heirUnowned bool
	// lingers is set while a finalizer or a grace period may still keep the object.
	lingers bool
	// byKcmenv is set for kcmenv's own work.
	byKcmenv bool
	// routine is set for the work of controllers other than the garbage collector and the
	// namespace controller.
	routine bool
	advised advised
}

// Ref returns that of a request for the object.
func (a Action) Ref() audit.Ref {
	return audit.Ref{APIGroup: a.Resource.Group, Resource: a.Resource.Resource, Namespace: a.Namespace, Name: a.Name}
}

func (a Action) isEvent() bool { return a.Ref().IsEvent() }

func (a Action) String() string {
	return fmt.Sprintf("%s %s: %s: %s%s", a.at.Format("15:04:05.000"), a.Actor, a.Ref(), a.Verb, a.reasonSuffix())
}

func (a Action) reasonSuffix() string {
	if a.Reason == "" {
		return ""
	}
	return ": " + a.Reason
}

// Explain returns a line that gives the action as the cause of a symptom.
func (a Action) Explain(symptom string) string {
	did := "deleted it" + a.reasonSuffix()
	if a.Verb == FinalizerRemoved {
		did = "removed its finalizer " + a.Reason
	}
	return fmt.Sprintf("%s: %s, because %s had already %s", a.Ref(), symptom, a.actorPhrase(), did)
}

// Cause returns the same text for all actions that a reader would take for repeats of each other.
func (a Action) Cause() string {
	return fmt.Sprintln(a.Actor, a.Verb, a.Cure())
}

func (a Action) actorPhrase() string {
	if a.Actor == collectorActor || a.Actor == namespaceActor {
		return "the " + a.Actor
	}
	return a.Actor
}
