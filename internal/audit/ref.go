package audit

import (
	"slices"

	"k8s.io/apimachinery/pkg/runtime/schema"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// A Ref is what a request is about. It has no name for a collection, or for a create with generateName.
type Ref struct{ APIGroup, Resource, Subresource, Namespace, Name string }

// RefOf returns the Ref of a request for an object.
func RefOf(o kube.Object) Ref {
	return Ref{APIGroup: o.Kind.Group, Resource: o.Kind.Resource, Namespace: o.Namespace, Name: o.Name}
}

// GroupResource returns the kind's resource.
func (r Ref) GroupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.APIGroup, Resource: r.Resource}
}

// Is reports whether r refers to a resource such as "pods" or "roles.rbac.authorization.k8s.io". It
// compares the group too, because a CRD may have the same plural as a built-in kind.
func (r Ref) Is(resource string) bool {
	return r.GroupResource() == schema.ParseGroupResource(resource)
}

// IsEvent reports whether r is an Event, in either of its groups.
func (r Ref) IsEvent() bool { return r.Is("events") || r.Is("events.events.k8s.io") }

// Chatter reports whether r is of a kind that is written over and over although nothing is happening.
func (r Ref) Chatter() bool {
	return r.IsEvent() || r.Is("leases.coordination.k8s.io")
}

// Whole returns r without its subresource.
func (r Ref) Whole() Ref {
	r.Subresource = ""
	return r
}

// Collection returns the Ref of a list of r's kind in r's namespace.
func (r Ref) Collection() Ref {
	return Ref{APIGroup: r.APIGroup, Resource: r.Resource, Namespace: r.Namespace}
}

// Home returns the namespace that r is in or, if r is a Namespace, that one.
func (r Ref) Home() string {
	if r.Is("namespaces") {
		return r.Name
	}
	return r.Namespace
}

// Readers returns the Refs of the reads that return an object: by name, in its namespace, and in all namespaces.
func (r Ref) Readers() []Ref {
	return []Ref{r.Whole(), r.Collection(), {APIGroup: r.APIGroup, Resource: r.Resource}}
}

// Covers reports whether a request for r, which may be a collection, can touch an object.
func (r Ref) Covers(object Ref) bool { return slices.Contains(object.Readers(), r.Whole()) }

// String returns a name such as "configmaps shop/cart" or "jobs.batch in shop".
func (r Ref) String() string {
	switch {
	case r.Name != "":
		return r.GroupResource().String() + " " + kube.QualifiedName(r.Namespace, r.Name)
	case r.Namespace != "":
		return r.GroupResource().String() + " in " + printable.Name(r.Namespace)
	default:
		return r.GroupResource().String()
	}
}
