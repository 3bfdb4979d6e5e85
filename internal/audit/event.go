package audit

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// An Event holds the fields of an audit event that kcmenv reads. Importing the real
// type would add k8s.io/apiserver to every user's build.
type Event struct {
	AuditID, Stage, Verb, RequestURI, UserAgent string
	RequestReceivedTimestamp, StageTimestamp    time.Time

	User             authenticationv1.UserInfo
	ImpersonatedUser *authenticationv1.UserInfo
	ObjectRef        Ref
	ResponseStatus   struct {
		Code    int
		Message string
	}
	Annotations                   map[string]string
	RequestObject, ResponseObject json.RawMessage

	DryRun bool `json:"-"`
}

func decodeEvent(line []byte) (*Event, error) {
	e := &Event{}
	err := json.Unmarshal(line, e)
	// A create's event has the namespace from the request's body, even if the kind has no namespaces.
	if e.ObjectRef.Is("namespaces") || e.Verb == "create" && !strings.Contains(e.RequestURI, "/namespaces/") {
		e.ObjectRef.Namespace = ""
	}
	e.DryRun = strings.Contains(e.RequestURI, "dryRun=") || e.Deletes() && len(e.Request().DryRun) > 0
	return e, err
}

// Begins reports whether the event marks the start of a request. Another event marks its end.
func (e *Event) Begins() bool { return e.Stage == "RequestReceived" }

// Succeeded reports whether the request has ended, and without an error.
func (e *Event) Succeeded() bool {
	return !e.Begins() && e.ResponseStatus.Code < http.StatusMultipleChoices
}

// Deletes reports whether the request is to delete an object or a collection.
func (e *Event) Deletes() bool { return e.Verb == "delete" || e.Verb == "deletecollection" }

// Writes reports whether the request is to create or change an object.
func (e *Event) Writes() bool { return e.Verb == "create" || e.Verb == "update" || e.Verb == "patch" }

// Changes reports whether the request has written or deleted something. The log does not show
// whether an update left the object as it was.
func (e *Event) Changes() bool { return e.Succeeded() && !e.DryRun && (e.Writes() || e.Deletes()) }

// Creates reports whether the request created an object. An apply or an update can do that too.
func (e *Event) Creates() bool {
	return e.ResponseStatus.Code == http.StatusCreated && e.ObjectRef.Subresource == "" && !e.DryRun
}

// Request returns the request's body, if the policy has it logged.
func (e *Event) Request() Body { return decodeBody(e.RequestObject) }

// Response returns the response's body, if the policy has it logged.
func (e *Event) Response() Body { return decodeBody(e.ResponseObject) }

// AuthorizedUser returns who the request was authorized as.
func (e *Event) AuthorizedUser() string { return cmp.Or(e.ImpersonatedUser, &e.User).Username }

// ByController reports whether kube-controller-manager or the scheduler made the request.
// When each controller has its own service account, kube-controller-manager ends its user
// agent with that account's name.
func (e *Event) ByController() bool {
	user := e.User.Username
	return user == kube.CollectorUser || user == kube.ManagerUser || user == kube.SchedulerUser ||
		strings.HasPrefix(user, kube.ControllerAccounts) && strings.HasSuffix(e.UserAgent, "/"+user)
}

// Controller returns the name that ends a controller's user agent, such as "job-controller".
func (e *Event) Controller() string { return e.UserAgent[strings.LastIndexAny(e.UserAgent, "/:")+1:] }

// ByNamespaceController reports whether the namespace controller made the request.
func (e *Event) ByNamespaceController() bool {
	return e.ByController() && e.Controller() == "namespace-controller"
}

// ByControlPlane reports whether a controller, the API server or kcmenv made the request.
func (e *Event) ByControlPlane() bool {
	return e.ByController() || e.User.Username == kube.APIServerUser || e.User.Username == kube.OwnUser
}

// A Body holds only the parts of a request or response body that explain a deletion,
// so no Secret's data is ever kept.
type Body struct {
	Metadata Meta
	Items    []struct{ Metadata Meta }
	// Details is a field of a Status, and DryRun is a field of DeleteOptions.
	Details struct{ UID types.UID }
	DryRun  []string
	// Status has a pod's conditions, one of which says why it was evicted.
	Status struct{ Conditions []Condition }
}

// A Condition is the part of an object's condition that a Body holds.
type Condition struct{ Type, Status, Message string }

// Meta is the part of an object's metadata that a Body holds.
type Meta struct {
	Namespace, Name   string
	UID               types.UID
	DeletionTimestamp string
	Finalizers        []string
	Labels            map[string]string
	OwnerReferences   []metav1.OwnerReference

	DeletionGracePeriodSeconds int64
}

// Holds reports whether something keeps the object from going once it is deleted.
func (m Meta) Holds() bool { return len(m.Finalizers) > 0 || m.DeletionGracePeriodSeconds > 0 }

// decodeBody leaves out the fields that are absent or of another shape.
func decodeBody(raw json.RawMessage) Body {
	var body Body
	_ = json.Unmarshal(raw, &body)
	return body
}
