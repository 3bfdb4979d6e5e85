package audit

import (
	"fmt"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// Policy returns the audit policy that a Log needs. The first matching rule decides.
func Policy() []byte {
	return fmt.Appendf(nil, `apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted]
rules:
# The collector reads an object's owner references just before it acts on them.
- {users: [%[1]q], verbs: [get], level: RequestResponse}
- {users: [%[1]q], verbs: [patch], level: RequestResponse}
# The response to a delete shows that a UID has existed. Its start shows that a response is to come.
- {verbs: [delete, deletecollection], level: RequestResponse}
# The namespace controller reads the namespace each time that it starts to empty it.
- {users: [%[2]q, %[5]q], verbs: [get], resources: [{resources: [namespaces]}], level: RequestResponse}
# A controller that waits for an answer is asleep, but has not finished.
- {users: [%[1]q, %[2]q, %[5]q, %[7]q], verbs: [get, list], level: Metadata}
- {users: [%[1]q, %[2]q, %[5]q], verbs: [watch], level: None}
# A request of kcmenv's own shows that the log still works.
- {users: [%[4]q], nonResourceURLs: [%[6]q], level: Metadata, omitStages: [RequestReceived]}
# The creation of the first namespaces shows that etcd was empty. The API server's other cluster-wide objects are its own to keep.
- {users: [%[3]q], verbs: [create], resources: [{resources: [namespaces]}], level: Metadata}
- {users: [%[3]q], namespaces: [""], level: None}
# These are many, and kcmenv knows when it has begun one.
- {users: [%[4]q], resources: [{resources: [pods/status, nodes/status]}], level: Metadata, omitStages: [RequestReceived]}
# Any of these can create an object, so the start of the request is logged too.
- {verbs: [create, update, patch], level: Metadata}
- {users: [%[3]q, %[4]q, %[7]q], level: None}
# A policy cannot ask for refusals alone. Administrators count, as they may impersonate.
- {level: Metadata, omitStages: [RequestReceived]}
`, kube.CollectorUser, kube.ManagerUser, kube.APIServerUser, kube.OwnUser, kube.NamespaceUser, kube.PingPath, kube.SchedulerUser)
}
