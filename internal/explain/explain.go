// Package explain waits for objects to be deleted or become ready, and says why they do not. It
// changes nothing: it reads, and makes dry runs to learn what admission would say.
package explain

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/deletions"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/operator"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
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
	// Collector and Manager are the users that the garbage collector and the other controllers act
	// as, where that is known. Admission may refuse them what it allows an administrator.
	Collector, Manager kube.Identity
	// Record and Denials are empty unless kcmenv configured the API server's audit log.
	Record   *deletions.Record
	Denials  *rbac.Denials
	Operator *operator.Operator
	// Foreign is set for a cluster that kcmenv did not start.
	Foreign bool
	// MayProbe, if it is set, narrows down the objects that dry runs are made on.
	MayProbe func(kube.Object) bool
	// Fast is set if FastNamespaceDeletion is on.
	Fast bool
	// Nodes is set if the cluster has simulated nodes.
	Nodes bool
}

// An explainer follows the chain of causes from some objects.
type explainer struct {
	Cluster
	causes
	diagnosis *diagnosis
	subject   kube.Object
	api       kube.API
	listings  map[string]kube.Listing
	// owned indexes the objects of each namespace's listing by the UIDs of their owners.
	owned  map[string]map[types.UID][]kube.Object
	owners ownerReader
	// hung is set once a dry run has gone unanswered. No more are made, since they would hang too.
	hung bool
}

// Explain returns why an object is still there, as indented lines.
func (c Cluster) Explain(ctx context.Context, o kube.Object) string {
	return "  " + strings.Join(c.ExplainAll(ctx, []kube.Object{o}, maxCauses), "\n  ")
}

// ExplainAll returns why the objects are still there. Once it has limit lines, it only counts the rest.
func (c Cluster) ExplainAll(ctx context.Context, objects []kube.Object, limit int) []string {
	if len(objects) == 0 {
		return nil
	}
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return []string{err.Error()}
	}
	e := &explainer{
		Cluster: c, causes: newCauses(limit), diagnosis: newDiagnosis(c), api: api, owners: newOwnerReader(c.Client),
		listings: map[string]kube.Listing{}, owned: map[string]map[types.UID][]kube.Object{},
	}
	for _, e.subject = range ownersFirst(objects) {
		if before := len(e.lines); e.visit(e.subject) {
			if e.explainVisited(ctx, e.subject); len(e.lines) == before && ctx.Err() == nil {
				e.say(e.subject, GoesShortly)
			}
		}
	}
	if bug := c.Client.CacheBug(ctx); bug != "" {
		e.add(bug)
	}
	if ctx.Err() != nil {
		e.add("the API server was too slow to find every cause")
	}
	return e.finish()
}

// ownersFirst moves each object whose owner is also in the list to the end, so that a chain of
// owners is explained from its top.
func ownersFirst(objects []kube.Object) []kube.Object {
	uids := kube.UIDs(objects)
	isOwned := func(o kube.Object) bool {
		return slices.ContainsFunc(o.OwnerReferences, func(owner metav1.OwnerReference) bool { return uids.Has(owner.UID) })
	}
	return append(slices.DeleteFunc(slices.Clone(objects), isOwned), kube.Filter(objects, isOwned)...)
}

func listWithinPatience(ctx context.Context, client *kube.Client, kinds []kube.Kind, namespace string) kube.Listing {
	ctx, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	return client.List(ctx, kinds, namespace)
}

func (e *explainer) list(ctx context.Context, namespace string) kube.Listing {
	listing, listed := e.listings[namespace]
	if !listed {
		listing = listWithinPatience(ctx, e.Client, e.api.Kinds, namespace)
		e.listings[namespace], e.owned[namespace] = listing, kube.ByOwner(listing.Objects)
	}
	return listing
}

func (e *explainer) explain(ctx context.Context, o kube.Object) {
	if e.visit(o) {
		e.explainVisited(ctx, o)
	}
}

func (e *explainer) explainVisited(ctx context.Context, o kube.Object) {
	if o.Terminating() {
		e.explainTerminating(ctx, o)
	} else {
		e.explainUndeleted(ctx, o)
	}
}

func (e *explainer) explainUndeleted(ctx context.Context, o kube.Object) {
	if o.Namespace != "" {
		if namespace, exists, _ := e.Client.Get(ctx, kube.NamespaceKind(), "", o.Namespace, ""); exists && namespace.Terminating() && !e.visited.Has(namespace.UID) {
			e.visited.Delete(o.UID)
			e.follow(o, fmt.Sprintf("goes with namespace %q, which is terminating", o.Namespace), namespace, func() { e.explainTerminating(ctx, namespace) })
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

// collectorTrouble reports whether the garbage collector is not at work. If so, it adds
// that to the explanation.
func (e *explainer) collectorTrouble(o kube.Object, situation string) bool {
	status := e.Status(controllers.GarbageCollector)
	if !status.Works() {
		e.say(o, fmt.Sprintf("%s, but the garbage collector %s", situation, status))
	}
	return !status.Works()
}
