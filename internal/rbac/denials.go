package rbac

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/audit"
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

const (
	persistentRefusals = 3
	keptRequests       = 256
)

// Denials is what RBAC has refused, according to an audit log.
type Denials struct {
	log *audit.Log

	mu  sync.Mutex
	all []Denial
	// last is when each request was last refused.
	last  map[Denial]time.Time
	count map[Denial]int
	// tending holds the kinds that each user has read or updated. Such a user may be the
	// kind's controller.
	tending sets.Set[tender]
	// latest holds the last few requests that were refused.
	latest []refusedRequest
}

type refusedRequest struct {
	auditID string
	denials []Denial
}

type tender struct {
	user     string
	resource schema.GroupResource
}

// NewDenials returns Denials that observe log from now on.
func NewDenials(log *audit.Log) *Denials {
	d := &Denials{log: log, last: map[Denial]time.Time{}, count: map[Denial]int{}, tending: sets.New[tender]()}
	log.Subscribe(d)
	return d
}

// Break implements audit.Observer.
func (*Denials) Break(error) {}

// Observe implements audit.Observer.
func (d *Denials) Observe(e *audit.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if e.Succeeded() && !e.ByControlPlane() && e.Verb != "create" && !e.Deletes() {
		d.tending.Insert(tender{user: e.AuthorizedUser(), resource: e.ObjectRef.GroupResource()})
	}
	denials := denialsOf(e)
	if len(denials) > 0 {
		d.latest = append(d.latest[max(0, len(d.latest)-keptRequests):], refusedRequest{auditID: e.AuditID, denials: denials})
	}
	for _, denial := range denials {
		if d.count[denial]++; d.count[denial] == 1 {
			d.all = append(d.all, denial)
		}
		d.last[denial] = e.StageTimestamp
	}
}

// Since returns the distinct requests that RBAC has refused since a time, oldest first.
func (d *Denials) Since(since time.Time) []Denial {
	return d.where(func(denial Denial) bool { return !d.last[denial].Before(since) })
}

// Of returns what RBAC denied in a request that has just been answered, if anything.
func (d *Denials) Of(auditID string) []Denial {
	d.log.Sync()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, request := range d.latest {
		if request.auditID == auditID {
			return request.denials
		}
	}
	return nil
}

// BearingOn returns the denials that may keep a controller from removing its finalizer from an
// object, which was created and deleted at the given times.
func (d *Denials) BearingOn(o kube.Object, created, deleted time.Time) []Denial {
	return d.where(func(denial Denial) bool { return d.bearsOn(denial, o, created, deleted) })
}

func (d *Denials) where(keep func(Denial) bool) []Denial {
	d.log.Sync()
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(d.all), func(denial Denial) bool { return !keep(denial) })
}

// bearsOn reports whether a denial may be what keeps a controller from removing its
// finalizer from o. That is so if the refused request was to read or update o itself. It is
// also so for any denial since o's deletion to a user who may be the controller of o's
// kind, because that request may be part of the controller's clean-up.
func (d *Denials) bearsOn(denial Denial, o kube.Object, created, deleted time.Time) bool {
	resource := o.Kind.GroupResource()
	if (schema.GroupResource{Group: denial.Group, Resource: denial.Resource}) == resource && denial.Verb != "create" && denial.Verb != "delete" {
		// An informer retries after a denial, but its back-off can be longer than the
		// object's age. So an older denial counts too, if it has been repeated.
		current := !d.last[denial].Before(created) || d.count[denial] >= persistentRefusals
		return current && (denial.Namespace == "" || denial.Namespace == o.Namespace || !o.Kind.Namespaced) && (denial.Name == "" || denial.Name == o.Name)
	}
	return d.tending.Has(tender{user: denial.User, resource: resource}) && !d.last[denial].Before(deleted)
}
