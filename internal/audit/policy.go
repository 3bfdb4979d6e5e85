// Package audit follows the API server's audit log, to tell what the
// controllers did, what RBAC refused, and which writes are still under way.
package audit

import (
	"encoding/json"
	"fmt"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Policy returns the audit policy that a Log needs. The first matching rule decides.
func Policy() []byte {
	return fmt.Appendf(nil, `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted]
rules:
# The collector reads an object's owner references just before it acts on them.
- {users: [%[1]q], verbs: [get, patch], level: RequestResponse, omitStages: [RequestReceived]}
# The namespace controller reads the namespace, and then deletes whole collections.
- {users: [%[2]q, %[5]q], verbs: [get], resources: [{resources: [namespaces]}], level: RequestResponse, omitStages: [RequestReceived]}
- {users: [%[2]q, %[5]q], verbs: [deletecollection], level: RequestResponse, omitStages: [RequestReceived]}
- {users: [%[1]q, %[2]q, %[5]q], verbs: [get, list, watch], level: None}
# A request of kcmenv's own shows that the log still works.
- {users: [%[4]q], nonResourceURLs: [%[6]q], level: Metadata, omitStages: [RequestReceived]}
- {users: [%[3]q, %[4]q], level: None}
# Any of these can create an object, so their beginnings matter too.
- {verbs: [create, update, patch], level: Metadata}
# A policy cannot ask for refusals alone. Administrators count, as they may impersonate.
- {level: Metadata, omitStages: [RequestReceived]}
`, kube.CollectorUser, kube.ManagerUser, kube.APIServerUser, kube.OwnUser, kube.NamespaceUser, kube.PingPath)
}

// An event is the part of an audit event that is read here. Importing the real
// type would add k8s.io/apiserver to every user's build.
type event struct {
	AuditID, Stage, Verb, RequestURI, UserAgent string

	User             authenticationv1.UserInfo
	ImpersonatedUser *authenticationv1.UserInfo
	ObjectRef        objectRef
	ResponseStatus   struct {
		Code    int
		Message string
	}
	Annotations                   map[string]string
	RequestObject, ResponseObject json.RawMessage
}

type objectRef struct{ APIGroup, Resource, Subresource, Namespace, Name string }

// An objectBody keeps only what explains a deletion, so no Secret's data is ever held.
type objectBody struct {
	Metadata objectMeta
	Items    []struct{ Metadata objectMeta }
}

type objectMeta struct {
	Name, UID         string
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
