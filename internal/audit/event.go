package audit

import (
	"cmp"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

const stageReceived = "RequestReceived"

// An event holds the fields of an audit event that this package reads. Importing the real
// type would add k8s.io/apiserver to every user's build.
type event struct {
	AuditID, Stage, Verb, RequestURI, UserAgent string
	RequestReceivedTimestamp, StageTimestamp    time.Time

	User             authenticationv1.UserInfo
	ImpersonatedUser *authenticationv1.UserInfo
	ObjectRef        objectRef
	ResponseStatus   struct {
		Code    int
		Message string
	}
	Annotations                   map[string]string
	RequestObject, ResponseObject json.RawMessage

	DryRun bool `json:"-"`
}

func decodeEvent(line []byte) (*event, error) {
	e := &event{}
	err := json.Unmarshal(line, e)
	if e.ObjectRef.is("namespaces") {
		e.ObjectRef.Namespace = ""
	}
	e.DryRun = strings.Contains(e.RequestURI, "dryRun=") || e.deletes() && len(decodeBody(e.RequestObject).DryRun) > 0
	return e, err
}

func (e *event) succeeded() bool { return e.ResponseStatus.Code < http.StatusMultipleChoices }

func (e *event) deletes() bool { return e.Verb == "delete" || e.Verb == "deletecollection" }

func (e *event) writes() bool { return e.Verb == "create" || e.Verb == "update" || e.Verb == "patch" }

// isRoutineWrite reports whether the event is a write by the API server, the scheduler or
// kcmenv that is audited only to track which objects may exist.
func (e *event) isRoutineWrite() bool {
	user := e.User.Username
	return e.writes() && e.ObjectRef.Subresource != "finalize" && (user == kube.APIServerUser || user == kube.OwnUser || user == kube.SchedulerUser)
}

// creates reports whether the request created an object. An apply or an update can do that too.
func (e *event) creates() bool {
	return e.ResponseStatus.Code == http.StatusCreated && e.ObjectRef.Subresource == "" && !e.DryRun
}

func (e *event) response() objectBody { return decodeBody(e.ResponseObject) }

// deletedUID returns the UID in the response to a delete, which is either the object or a Status.
func (e *event) deletedUID() types.UID {
	body := e.response()
	return cmp.Or(body.Metadata.UID, body.Details.UID)
}

// user returns who the request was authorized as.
func (e *event) user() string { return cmp.Or(e.ImpersonatedUser, &e.User).Username }

// byController reports whether kube-controller-manager or the scheduler made the request.
// When each controller has its own service account, kube-controller-manager ends its user
// agent with that account's name.
func (e *event) byController() bool {
	user := e.User.Username
	return user == kube.CollectorUser || user == kube.ManagerUser || user == kube.SchedulerUser ||
		strings.HasPrefix(user, kube.ControllerAccounts) && strings.HasSuffix(e.UserAgent, "/"+user)
}

// controller returns the name that ends a controller's user agent, such as "job-controller".
func (e *event) controller() string { return e.UserAgent[strings.LastIndexAny(e.UserAgent, "/:")+1:] }

func (e *event) byControlPlane() bool {
	return e.byController() || e.User.Username == kube.APIServerUser || e.User.Username == kube.OwnUser
}

type objectRef struct{ APIGroup, Resource, Subresource, Namespace, Name string }

func refOf(o kube.Object) objectRef {
	return objectRef{APIGroup: o.Kind.Group, Resource: o.Kind.Resource, Namespace: o.Namespace, Name: o.Name}
}

func (r objectRef) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.APIGroup, Resource: r.Resource}
}

// is reports whether r refers to a resource such as "pods" or "roles.rbac.authorization.k8s.io". It
// compares the group too, because a CRD may have the same plural as a built-in kind.
func (r objectRef) is(resource string) bool {
	return r.groupResource() == schema.ParseGroupResource(resource)
}

// covers reports whether a request for r, which may be a collection, can touch an object.
func (r objectRef) covers(object objectRef) bool {
	return r.groupResource() == object.groupResource() && r.Namespace == object.Namespace && (r.Name == "" || r.Name == object.Name)
}

// An objectBody holds only the parts of a request or response body that explain a deletion,
// so no Secret's data is ever kept.
type objectBody struct {
	Metadata objectMeta
	Items    []struct{ Metadata objectMeta }
	// Details is a field of a Status, and DryRun is a field of DeleteOptions.
	Details struct{ UID types.UID }
	DryRun  []string
}

type objectMeta struct {
	Namespace, Name   string
	UID               types.UID
	DeletionTimestamp string
	Finalizers        []string
	OwnerReferences   []metav1.OwnerReference
}

// decodeBody returns the zero value for a body that is absent or of another shape.
func decodeBody(raw json.RawMessage) objectBody {
	var body objectBody
	_ = json.Unmarshal(raw, &body)
	return body
}
