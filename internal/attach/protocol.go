// Package attach lets a test or a shell work with a cluster that another kcmenv process
// hosts. The guest reads the audit log and the API server by itself. For what only the host
// can do, such as pausing its collector, it sends JSON over HTTP on a private Unix socket.
package attach

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/cleanup"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// protocol must be raised when a guest and a host of different releases would misread each
// other. That covers the calls below, and the audit policy. The describe call never changes.
const protocol = 2

// A Description is what a host tells each guest about its cluster.
type Description struct {
	Protocol int
	// Starting is set, and nothing below is, until the cluster has started.
	Starting bool
	// UID is that of the default namespace, which no other cluster has.
	UID types.UID
	// Verb is the command's verb that started the cluster.
	Verb string
	// Kubeconfig is for kcmenv's own user.
	Kubeconfig []byte
	// Collector and Manager are who the controllers act as.
	Collector, Manager kube.Identity
	// AuditLog is empty if the launcher has taken over auditing.
	AuditLog string
	// Logs are the files of the processes' output.
	Logs []string
	// Controllers are those that run. Available are those that could, and is empty if that is unknown.
	Controllers, Available []string

	Nodes                                               int
	FastNamespaceDeletion, FinishPodDeletion, PodsFirst bool
}

// A method is a path, with the types of its argument and its result.
type method[In, Out any] string

type nothing struct{}

const (
	// sessionPath stays open for as long as the guest lives, and streams the host's errors to it.
	sessionPath = "/session"

	describe        method[nothing, Description]      = "/describe"
	askStatus       method[string, status]            = "/status"
	pause           method[nothing, nothing]          = "/pause"
	resume          method[nothing, nothing]          = "/resume"
	sweep           method[kube.Object, nothing]      = "/sweep"
	takeBaseline    method[nothing, nothing]          = "/baseline"
	reset           method[nothing, nothing]          = "/reset"
	setPodState     method[podState, nothing]         = "/pod-state"
	setNodeReady    method[nodeState, nothing]        = "/node-state"
	leaveWebhooks   method[cleanup.Webhooks, nothing] = "/webhooks"
	claimNamespace  method[string, nothing]           = "/claim"
	otherNamespaces method[nothing, []string]         = "/others"
)

type request[In any] struct {
	Session  string
	Deadline time.Time
	Argument In
}

type response[Out any] struct {
	Result Out
	Error  string
	// TimedOut is set if the error wraps the end of the deadline, and Late holds the objects of a nodes.LateError.
	TimedOut bool
	Late     []kube.Object
}

type status struct {
	State controllers.State
	Cause string
}

type podState struct {
	Target kube.Object
	State  kubelet.State
}

type nodeState struct {
	Name  string
	Ready bool
}

// Port returns the port of a config's server, which labels the socket of its host.
func Port(config *rest.Config) string {
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return ""
	}
	return cmp.Or(server.Port(), "443")
}
