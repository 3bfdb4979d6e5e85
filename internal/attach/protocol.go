// Package attach lets a test or a shell command use a cluster that another kcmenv process runs. The
// process that runs the cluster is the host, and one that attaches to it is a guest.
//
// A guest reads the audit log and talks to the API server directly. For the rest, the host serves
// it a backend.Backend, as JSON over HTTP on a private Unix socket.
package attach

import (
	"cmp"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/activity"
	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/nodes"
	"github.com/kcmenv/envtest-kcm/internal/rbac"
	"github.com/kcmenv/envtest-kcm/internal/sweep"
)

// protocol is the version of this protocol. Raise it whenever a guest and a host from different
// releases would misunderstand each other, whether through a change to the calls below or to the
// audit policy. The describe call carries the version, so it must never change.
const protocol = 5

// A Description is what a host tells each guest about its cluster.
type Description struct {
	Protocol int
	// Starting is true until the cluster has started. Meanwhile the fields below are empty.
	Starting bool
	// UID is the UID of the default namespace, which identifies the cluster.
	UID types.UID
	// Verb is the kcmenv subcommand that started the cluster, such as "up", and PID is its process.
	Verb string
	PID  int
	// Kubeconfig is for the user that kcmenv makes its own requests as.
	Kubeconfig []byte
	// Collector is the identity of the garbage collector, and Manager that of the other
	// controllers.
	Collector, Manager kube.Identity
	// Audit is empty if whatever launched the API server set its own audit flags.
	Audit audit.Paths
	// Logs are the paths of the processes' log files.
	Logs []string
	Has  backend.Features
	// ServerFlags are the values of --apiserver-flag.
	ServerFlags []string
}

// A method is the URL path of a call. In and Out are the types of its argument and its result.
type method[In, Out any] string

type nothing struct{}

const (
	// sessionPath is for the request that stays open for as long as the guest lives. The
	// host streams its errors in the response, and an empty one as a sign of life.
	sessionPath = "/session"

	describe method[nothing, Description] = "/describe"
	leave    method[nothing, nothing]     = "/leave"

	askStatus       method[string, status]                    = "/status"
	pauseCollector  method[nothing, nothing]                  = "/pause"
	resumeCollector method[nothing, nothing]                  = "/resume"
	sweepNamespace  method[kube.Object, nothing]              = "/sweep"
	steer           method[nodes.Wish, nothing]               = "/steer"
	grant           method[rbac.Grant, nothing]               = "/grant"
	install         method[sweep.Webhooks, nothing]           = "/install"
	takeBaseline    method[nothing, nothing]                  = "/baseline"
	reset           method[nothing, nothing]                  = "/reset"
	askActivity     method[activity.Query, activity.Activity] = "/activity"
	claim           method[string, nothing]                   = "/claim"
	claimedByOthers method[nothing, []string]                 = "/others"
)

type request[In any] struct {
	Session  string
	Deadline time.Time
	Argument In
}

type response[Out any] struct {
	Result Out
	Error  string
	// TimedOut is set if the error wraps context.DeadlineExceeded. Late holds the objects
	// of a nodes.LateError.
	TimedOut bool
	Late     []kube.Object
}

type status struct {
	State controllers.State
	Cause string
}

// Port returns the port of config's API server. The host's socket is named after it.
func Port(config *rest.Config) string {
	server, _, err := rest.DefaultServerUrlFor(config)
	if err != nil {
		return ""
	}
	return cmp.Or(server.Port(), "443")
}
