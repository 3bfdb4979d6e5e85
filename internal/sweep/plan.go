package sweep

import (
	"cmp"
	"slices"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A plan is what one pass of Reset has to do.
type plan struct {
	// remove holds what is not kept, and what is kept but can only come back by going first.
	remove []kube.Object
	// disown holds the kept objects that have owners which are not, with only the owners to stay.
	disown []kube.Object
	// inspect holds the kept objects that may have been changed, and recreate the missing ones.
	inspect, recreate []kube.Object

	// made holds what is kept only because a controller made it for a kept object.
	made []kube.Object
	// ownersGoing holds the owners that disown takes away.
	ownersGoing sets.Set[types.UID]
	// lost holds the entries that have been deleted, whether or not their names are taken again.
	lost []kube.Object
}

func (p plan) objects() []kube.Object {
	return slices.Concat(p.remove, p.disown, p.inspect, p.recreate)
}

// only returns the work on some of the objects.
func (p plan) only(wanted func(kube.Object) bool) plan {
	p.remove, p.disown = kube.Filter(p.remove, wanted), kube.Filter(p.disown, wanted)
	p.inspect, p.recreate = kube.Filter(p.inspect, wanted), kube.Filter(p.recreate, wanted)
	return p
}

// isAdmission reports whether an object configures a webhook or a policy. Neither applies to those.
func isAdmission(o kube.Object) bool { return o.Kind.Group == admissionv1.GroupName }

// A planner decides what is kept. It makes no request.
type planner struct {
	baseline *Baseline
	entries  entries
	api      kube.API
	status   func(controller string) controllers.Status
	// provided reports whether the simulated nodes look after an object.
	provided func(kube.Object) bool
	// removed has, for each owner and kind, the objects that Reset has removed so far.
	removed map[litter]sets.Set[types.UID]
}

// A litter is the objects of one kind that have the same controlling, or else first, owner.
type litter struct {
	owner    types.UID
	resource schema.GroupResource
}

func litterOf(o kube.Object) (litter, bool) {
	if len(o.OwnerReferences) == 0 {
		return litter{}, false
	}
	owner := cmp.Or(metav1.GetControllerOfNoCopy(&o.ObjectMeta), &o.OwnerReferences[0])
	return litter{owner: owner.UID, resource: o.Kind.GroupResource()}, true
}

func (p planner) plan(found view) plan {
	kept := kube.UIDs(kube.Filter(found.Objects, p.keeps))
	for _, e := range p.entries {
		kept.Insert(e.UID)
	}
	result := plan{made: p.madeFor(kept, found.Objects), ownersGoing: sets.New[types.UID]()}
	made, present := kube.UIDs(result.made), sets.New[name]()
	for _, o := range found.Objects {
		present.Insert(nameOf(o))
		e, known := p.entryFor(o)
		if known && p.comesBack(e) && (o.UID != e.UID || o.Terminating()) {
			result.lost = append(result.lost, e.Object)
		}
		going := func(owner metav1.OwnerReference) bool { return p.isGoing(owner, e, kept) }
		switch {
		case !kept.Has(o.UID), o.Terminating() && (e.content != nil || made.Has(o.UID)):
			result.remove = append(result.remove, o)
		case made.Has(o.UID):
		case slices.ContainsFunc(o.OwnerReferences, going):
			for _, owner := range o.OwnerReferences {
				if going(owner) {
					result.ownersGoing.Insert(owner.UID)
				}
			}
			o.OwnerReferences = slices.DeleteFunc(slices.Clone(o.OwnerReferences), going)
			result.disown = append(result.disown, o)
		case e.content == nil, p.provided(o):
		case o.ResourceVersion != e.ResourceVersion, slices.ContainsFunc(o.OwnerReferences, p.isOutdated):
			result.inspect = append(result.inspect, o)
		}
	}
	for key, e := range p.entries {
		if !present.Has(key) && found.shows(e.Object) && p.comesBack(e) {
			result.recreate, result.lost = append(result.recreate, e.Object), append(result.lost, e.Object)
		}
	}
	return result
}

func (p planner) comesBack(e entry) bool { return e.comesBack() && !p.provided(e.Object) }

// entryFor returns the entry that stands for an object. An object that took the name of one that
// comes back is as good as that one, once it has been restored.
func (p planner) entryFor(o kube.Object) (entry, bool) {
	e, named := p.entries[nameOf(o)]
	if !named || e.UID != o.UID && !e.comesBack() {
		return entry{}, false
	}
	return e, true
}

// keeps reports whether an object is in the baseline, or maintained by the control plane.
func (p planner) keeps(o kube.Object) bool {
	_, known := p.entryFor(o)
	switch {
	case !p.inKeptNamespace(o):
		return false
	case known, p.provided(o), isAPIServersEndpoint(o):
		return true
	case p.baseline.unlisted.Has(o.Kind.GroupResource()) && !o.CreationTimestamp.After(p.baseline.taken):
		return true
	case o.Kind.Is("namespaces"):
		return isSystemNamespace(o.Name)
	case isInEveryNamespace(o):
		return o.Kind.Is("configmaps") || p.status(controllers.ServiceAccount).Runs()
	case p.baseline.launched && (o.Kind.Is(kube.CRDResource) || isAdmission(o) && strings.HasSuffix(o.Kind.Name, "WebhookConfiguration")):
		return true
	default:
		// If only the API server has written an object, such as its lease, the API server maintains it.
		return !isEvent(o) && writtenOnlyBy(o, byAPIServer)
	}
}

// inKeptNamespace allows for the API server creating its own namespaces in the background.
func (p planner) inKeptNamespace(o kube.Object) bool {
	_, known := p.entries[namespaceName(o.Namespace)]
	return o.Namespace == "" || known || isSystemNamespace(o.Namespace)
}

// isGoing reports whether a kept object has gained an owner that is not kept. The garbage
// collector would delete the object along with that owner.
func (p planner) isGoing(owner metav1.OwnerReference, e entry, kept sets.Set[types.UID]) bool {
	key, wasKept := p.baseline.nameOfUID(owner.UID)
	_, isKept := p.entries[key]
	had := slices.ContainsFunc(e.OwnerReferences, func(old metav1.OwnerReference) bool { return old.UID == owner.UID })
	return !kept.Has(owner.UID) && !had && (!wasKept || !isKept)
}

// isOutdated reports whether an owner has come back under another UID.
func (p planner) isOutdated(owner metav1.OwnerReference) bool {
	key, known := p.baseline.nameOfUID(owner.UID)
	e := p.entries[key]
	return known && e.comesBack() && e.UID != owner.UID
}

// madeFor returns what controllers have made for the kept objects, at any depth, and adds that to kept.
// Removing it would be of no use, because they would make it again.
func (p planner) madeFor(kept sets.Set[types.UID], found []kube.Object) []kube.Object {
	candidates := kube.Filter(found, func(o kube.Object) bool { return !kept.Has(o.UID) && p.inKeptNamespace(o) })
	var linked []kube.Object
	for _, o := range candidates {
		o.OwnerReferences = []metav1.OwnerReference{{UID: p.maker(o, found)}}
		linked = append(linked, o)
	}
	made := kube.UIDs(kube.Dependents(linked, kept, kube.AnyOwner))
	return kube.Filter(candidates, func(o kube.Object) bool { return made.Has(o.UID) })
}

// maker returns the object for which a controller has made o, or "".
func (p planner) maker(o kube.Object, found []kube.Object) types.UID {
	if key, _ := litterOf(o); p.isRemade(o) {
		return key.owner
	}
	if owner := metav1.GetControllerOfNoCopy(&o.ObjectMeta); owner != nil {
		// One that a test has changed must go, for its controller to make a fresh one.
		untouched := !slices.ContainsFunc(o.ManagedFields, byOthers)
		if writtenBy(o, byController) && untouched || p.isCustom(*owner) {
			return owner.UID
		}
		return ""
	}
	// These have no owner reference to what they were made for.
	switch {
	case o.Kind.Is("persistentvolumes"):
		return types.UID(strings.TrimPrefix(o.Name, "pvc-"))
	case !writtenOnlyBy(o, byController):
		return ""
	case o.Kind.Is("endpoints"):
		return p.find(found, func(service kube.Object) bool {
			return service.Kind.Is("services") && service.Namespace == o.Namespace && service.Name == o.Name
		})
	case o.Kind.Is("persistentvolumeclaims"):
		// A StatefulSet's claims are named after their pods.
		return p.find(found, func(pod kube.Object) bool {
			return pod.IsPod() && pod.Namespace == o.Namespace && strings.HasSuffix(o.Name, "-"+pod.Name)
		})
	default:
		return ""
	}
}

func (p planner) find(found []kube.Object, wanted func(kube.Object) bool) types.UID {
	if i := slices.IndexFunc(found, wanted); i >= 0 {
		return found[i].UID
	}
	for _, e := range p.entries {
		if wanted(e.Object) {
			return e.UID
		}
	}
	return ""
}

// isCustom reports whether an owner's controller is an operator, whose writes look like a test's.
func (p planner) isCustom(owner metav1.OwnerReference) bool {
	kind, _ := p.api.OwnerKind(owner)
	_, defined := p.entries[crdName(kind)]
	return defined
}

func crdName(kind kube.Kind) name {
	return nameOf(kube.Named(kube.CRDKind(), "", kind.GroupResource().String()))
}

// isRemade reports whether an object has appeared since Reset removed its like. That shows an
// operator at work, and not a test that only posed as one.
func (p planner) isRemade(o kube.Object) bool {
	key, _ := litterOf(o)
	return len(p.removed[key]) > 0 && !p.removed[key].Has(o.UID)
}

func (p planner) noteRemoved(objects []kube.Object) {
	for _, o := range objects {
		if key, owned := litterOf(o); owned {
			p.removed[key] = p.removed[key].Union(sets.New(o.UID))
		}
	}
}
