package explain

import (
	"context"
	"fmt"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// maxReadsByName is how many owners of one kind are read one by one before the kind is listed. On
// a busy machine, a request for each owner in a long chain would use up the time.
const maxReadsByName = 4

// ownerHolds reports whether an owner reference keeps o from being garbage collected. If so, it
// adds the reason to the explanation.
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
	owner, exists, err := e.owners.read(ctx, kind, o.Namespace, reference)
	switch {
	case err != nil:
		e.say(o, fmt.Sprintf("its owner %s cannot be read: %v", kube.OwnerName(reference), err))
	case !exists || owner.Terminating() && slices.Contains(owner.Finalizers, metav1.FinalizerDeleteDependents):
		return false
	case owner.Terminating():
		e.follow(o, fmt.Sprintf("its owner %s still exists, and is terminating", owner), owner, func() { e.explainTerminating(ctx, owner) })
	default:
		e.follow(o, fmt.Sprintf("its owner %s still exists", owner), owner, func() { e.explainUndeleted(ctx, owner) })
	}
	return true
}

// An ownerReader reads the owners for one explanation.
type ownerReader struct {
	client *kube.Client
	reads  map[listKey]int
	listed map[listKey][]kube.Object
}

func newOwnerReader(client *kube.Client) ownerReader {
	return ownerReader{client: client, reads: map[listKey]int{}, listed: map[listKey][]kube.Object{}}
}

// read returns the owner of an object that is in namespace, and whether that owner exists.
func (r ownerReader) read(ctx context.Context, kind kube.Kind, namespace string, reference metav1.OwnerReference) (kube.Object, bool, error) {
	if !kind.Namespaced {
		namespace = ""
	}
	in := listKey{kind: kind, namespace: namespace}
	if r.reads[in] == maxReadsByName {
		r.listed[in] = listWithinPatience(ctx, r.client, []kube.Kind{kind}, namespace).Objects
	}
	r.reads[in]++
	for _, o := range r.listed[in] {
		if o.UID == reference.UID && o.Name == reference.Name {
			return o, true, nil
		}
	}
	// A list can fail or be out of date, so only a read by name shows that an owner is gone.
	return r.client.Get(ctx, kind, namespace, reference.Name, reference.UID)
}
