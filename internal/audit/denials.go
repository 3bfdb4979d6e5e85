package audit

import (
	"fmt"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// A Denial is a request that RBAC refused. For a request that is not about a
// resource, Resource holds the URL's path.
type Denial struct{ User, Verb, Group, Resource, Subresource, Namespace, Name string }

// String returns a sentence that ends with the rule that would allow the request.
func (d Denial) String() string {
	user, verb := printable.Name(d.User), printable.Name(d.Verb)
	if strings.HasPrefix(d.Resource, "/") {
		return fmt.Sprintf("%s may not %s %s; allow it in a ClusterRole with the rule {nonResourceURLs: [%q], verbs: [%q]}",
			user, verb, printable.Name(d.Resource), d.Resource, d.Verb)
	}
	resource := d.Resource
	if d.Subresource != "" {
		resource += "/" + d.Subresource
	}
	target := printable.Name(resource)
	if d.Name != "" {
		target += fmt.Sprintf(" %q", d.Name)
	}
	if d.Group != "" {
		target += " of API group " + printable.Name(d.Group)
	}
	scope, role := "across the cluster", "a ClusterRole"
	if d.Namespace != "" {
		scope, role = fmt.Sprintf("in namespace %q", d.Namespace), "a Role or ClusterRole"
	}
	return fmt.Sprintf("%s may not %s %s %s; allow it in %s with the rule {apiGroups: [%q], resources: [%q], verbs: [%q]}",
		user, verb, target, scope, role, d.Group, resource, d.Verb)
}

const persistentRefusals = 3

// denials is what RBAC has refused.
type denials struct {
	all []Denial
	// last is when each request was last refused.
	last  map[Denial]time.Time
	count map[Denial]int
	// tending holds the kinds that each user has read or updated. Such a user may be the
	// kind's controller.
	tending sets.Set[tender]
}

type tender struct {
	user     string
	resource schema.GroupResource
}

func newDenials() denials {
	return denials{last: map[Denial]time.Time{}, count: map[Denial]int{}, tending: sets.New[tender]()}
}

func (d *denials) observe(e *event) {
	if e.succeeded() && e.Verb != "create" && !e.deletes() {
		d.tending.Insert(tender{user: e.user(), resource: e.ObjectRef.groupResource()})
	}
	for _, denial := range denialsOf(e) {
		if d.count[denial]++; d.count[denial] == 1 {
			d.all = append(d.all, denial)
		}
		d.last[denial] = e.StageTimestamp
	}
}

// bearsOn reports whether a denial may be what keeps a controller from removing its
// finalizer from o. That is so if the refused request was to read or update o itself. It is
// also so for any denial since o's deletion to a user who may be the controller of o's
// kind, because that request may be part of the controller's clean-up.
func (d *denials) bearsOn(denial Denial, o kube.Object, created, deleted time.Time) bool {
	resource := o.Kind.GroupResource()
	if (schema.GroupResource{Group: denial.Group, Resource: denial.Resource}) == resource && denial.Verb != "create" && denial.Verb != "delete" {
		// An informer retries after a denial, but its back-off can be longer than the
		// object's age. So an older denial counts too, if it has been repeated.
		current := !d.last[denial].Before(created) || d.count[denial] >= persistentRefusals
		return current && (denial.Namespace == "" || denial.Namespace == o.Namespace || !o.Kind.Namespaced) && (denial.Name == "" || denial.Name == o.Name)
	}
	return d.tending.Has(tender{user: denial.User, resource: resource}) && !d.last[denial].Before(deleted)
}
