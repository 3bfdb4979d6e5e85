// Package explain waits for deletions, and says why one is stuck. It changes
// nothing: it reads, and makes dry runs to learn what admission would say.
package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	maxCauses = 30
	// listPatience leaves time to explain the rest when one kind does not answer.
	listPatience = 2 * time.Second
)

// Cluster is what an explanation draws on.
type Cluster struct {
	Client *kube.Client
	Status func(controller string) controllers.Status
	// PodsFirst reports whether the namespace controller deletes nothing else while a pod remains.
	PodsFirst func() bool
	// Collector and Manager are who the controllers act as, where that is known.
	// Admission may refuse them what it allows an administrator.
	Collector, Manager kube.Identity
	// Existing is set for a cluster that something else started.
	Existing bool
	// Fast is set if FastNamespaceDeletion is on.
	Fast bool
}

// An explainer follows the chain of causes from one object.
type explainer struct {
	Cluster
	subject  kube.Object
	api      kube.API
	listings map[string]kube.Listing
	visited  sets.Set[types.UID]
	causes   []string
	omitted  int
	// hung is set once a dry run has gone unanswered, as the next would too.
	hung bool
}

// Explain returns why an object is still there, as indented lines.
func (c Cluster) Explain(ctx context.Context, o kube.Object) string {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return "  " + err.Error()
	}
	e := &explainer{Cluster: c, subject: o, api: api, listings: map[string]kube.Listing{}, visited: sets.New[types.UID]()}
	e.explain(ctx, o)
	if ctx.Err() != nil {
		e.add("the API server was too slow to find every cause")
	} else if len(e.causes) == 0 {
		e.say(o, "nothing holds it any more, so it should go shortly")
	}
	if e.omitted > 0 {
		e.causes = append(e.causes, fmt.Sprintf("and %d more objects", e.omitted))
	}
	return "  " + strings.Join(e.causes, "\n  ")
}

func (e *explainer) add(cause string) {
	if cause = printable.Line(cause); !slices.Contains(e.causes, cause) {
		e.causes = append(e.causes, cause)
	}
}

func (e *explainer) say(o kube.Object, cause string) { e.add(o.String() + ": " + cause) }

// visit reports whether an object is still to be explained.
func (e *explainer) visit(o kube.Object) bool {
	if e.visited.Has(o.UID) {
		return false
	}
	e.visited.Insert(o.UID)
	if len(e.causes) >= maxCauses {
		e.omitted++
		return false
	}
	return true
}

func (e *explainer) list(ctx context.Context, namespace string) kube.Listing {
	listing, listed := e.listings[namespace]
	if !listed {
		ctx, cancel := context.WithTimeout(ctx, listPatience)
		defer cancel()
		listing = e.Client.List(ctx, e.api.Kinds, namespace)
		e.listings[namespace] = listing
	}
	return listing
}

func (e *explainer) explain(ctx context.Context, o kube.Object) {
	switch {
	case !e.visit(o):
	case o.Terminating():
		e.explainTerminating(ctx, o)
	default:
		e.explainUndeleted(ctx, o)
	}
}

func (e *explainer) explainUndeleted(ctx context.Context, o kube.Object) {
	if o.Namespace != "" {
		if namespace, exists, _ := e.Client.Get(ctx, kube.NamespaceKind(), "", o.Namespace, ""); exists && namespace.Terminating() && !e.visited.Has(namespace.UID) {
			e.say(o, fmt.Sprintf("goes with namespace %q, which is terminating", o.Namespace))
			e.visited.Delete(o.UID)
			e.explain(ctx, namespace)
			return
		}
	}
	if len(o.OwnerReferences) == 0 {
		e.say(o, "nobody has deleted it, and it has no owner; delete it first")
		e.refusesDelete(ctx, kube.Identity{}, o)
		return
	}
	held := false
	for _, reference := range o.OwnerReferences {
		held = e.ownerHolds(ctx, o, reference) || held
	}
	if !held && !e.collectorTrouble(o, "its owners are gone or going") && !e.refusesDelete(ctx, e.Collector, o) && !e.unlistable(ctx, o.Namespace) {
		e.say(o, "its owners are gone or going, and the garbage collector has not got to it yet")
	}
}

// ownerHolds reports, and says, whether a reference keeps its object from being collected.
func (e *explainer) ownerHolds(ctx context.Context, o kube.Object, reference metav1.OwnerReference) bool {
	gvk := schema.FromAPIVersionAndKind(reference.APIVersion, reference.Kind)
	kind, _ := e.api.Find(gvk.GroupKind())
	never := fmt.Sprintf("its owner reference to %s can never be honoured: ", kube.OwnerName(reference))
	switch {
	case slices.Contains(e.api.Unavailable, gvk.GroupVersion()):
		e.say(o, fmt.Sprintf("its owner %s cannot be looked up", kube.OwnerName(reference)))
		e.unavailable(ctx)
		return true
	case !e.api.Serves(gvk):
		e.say(o, never+fmt.Sprintf("the API server serves no kind %s in %s; install its CRD or correct the reference", printable.Name(reference.Kind), printable.Name(reference.APIVersion)))
		return true
	case kind.Namespaced && o.Namespace == "":
		e.say(o, never+"a cluster-scoped object cannot have a namespaced owner")
		return true
	}
	owner, exists, err := e.Client.Get(ctx, kind, o.Namespace, reference.Name, reference.UID)
	switch {
	case err != nil:
		e.say(o, fmt.Sprintf("its owner %s cannot be read: %v", kube.OwnerName(reference), err))
	case !exists || owner.Terminating() && slices.Contains(owner.Finalizers, metav1.FinalizerDeleteDependents):
		return false
	case owner.Terminating():
		e.say(o, fmt.Sprintf("its owner %s still exists, and is terminating", owner))
		e.explain(ctx, owner)
	default:
		e.say(o, fmt.Sprintf("its owner %s still exists", owner))
		e.explain(ctx, owner)
	}
	return true
}

// collectorTrouble reports, and says, whether the garbage collector is not at work.
func (e *explainer) collectorTrouble(o kube.Object, situation string) bool {
	status := e.Status(controllers.GarbageCollector)
	if !status.Works() {
		e.say(o, fmt.Sprintf("%s, but the garbage collector %s", situation, status))
	}
	return !status.Works()
}

// Terminating explains every object in the cluster that is being deleted.
func (c Cluster) Terminating(ctx context.Context) (string, error) {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return "", err
	}
	return c.describe(ctx, c.Client.List(ctx, api.Kinds, "")), nil
}

// TerminatingAmong is Terminating for some objects alone, and the contents of any namespaces among them.
func (c Cluster) TerminatingAmong(ctx context.Context, objects []kube.Object) (string, error) {
	discover := sync.OnceValues(func() (kube.API, error) { return c.Client.Discover(ctx) })
	var found kube.Listing
	for _, wanted := range objects {
		o, exists, err := c.Client.Get(ctx, wanted.Kind, wanted.Namespace, wanted.Name, wanted.UID)
		if err != nil {
			return "", err
		} else if exists {
			found.Objects = append(found.Objects, o)
		}
		if exists && o.Kind.Is("namespaces") {
			api, err := discover()
			if err != nil {
				return "", err
			}
			contents := c.Client.List(ctx, api.Kinds, o.Name)
			found.Objects, found.Failed = append(found.Objects, contents.Objects...), append(found.Failed, contents.Failed...)
		}
	}
	return c.describe(ctx, found), nil
}

func (c Cluster) describe(ctx context.Context, listing kube.Listing) string {
	var report strings.Builder
	described := sets.New[types.UID]()
	for _, o := range listing.Objects {
		if !o.Terminating() || described.Has(o.UID) {
			continue
		}
		fmt.Fprintf(&report, "%s, finalizers %q\n", o, o.Finalizers)
		if described.Insert(o.UID).Len() <= maxExplained {
			fmt.Fprintln(&report, c.Explain(ctx, o))
		}
	}
	for _, failed := range listing.Failed {
		fmt.Fprintln(&report, failed.Error())
	}
	return report.String()
}
