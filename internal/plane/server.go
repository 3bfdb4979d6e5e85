package plane

import (
	"cmp"
	"strings"

	"k8s.io/client-go/rest"

	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A Server is an API server, whoever started it, and the users that kcmenv has there.
type Server struct {
	// Admin is the caller's config, and Own is the one for kcmenv's requests.
	Admin, Own *rest.Config
	// Collector and Manager are for the two controller-manager processes.
	Collector, Manager *rest.Config
	// Scheduler is nil unless there are simulated nodes.
	Scheduler *rest.Config
	// CollectorUser and ManagerUser are the users that Collector and Manager act as. They are empty
	// unless kcmenv started the server.
	CollectorUser, ManagerUser kube.Identity
	// LeavesEstablishing is set if the server waits for a kcm.Establisher to establish its CRDs.
	LeavesEstablishing bool
	// Flags are those that the caller's fields give the server, whether or not it was started with them.
	Flags []string
	// Facts returns what the server's flags say now, or nothing if they are unknown.
	Facts func() flags.ServerFacts
}

// addUsers fills in the users of a server that kcmenv started. modes holds the values of its
// --authorization-mode flag.
func (s *Server) addUsers(modes []string, nodes bool, user func(name string, groups ...string) (*rest.Config, error)) error {
	// The garbage collector gets the groups that it has on a real cluster, where RBAC grants it its
	// role. Without RBAC, it needs the administrators' group.
	s.CollectorUser = kube.Identity{UserName: kube.CollectorUser, Groups: kube.ServiceAccountGroups("kube-system")}
	if !strings.Contains(strings.Join(modes, ","), "RBAC") {
		s.CollectorUser.Groups = append(s.CollectorUser.Groups, kube.AdminGroup)
	}
	s.ManagerUser = kube.Identity{UserName: kube.ManagerUser, Groups: []string{kube.AdminGroup}}
	var errs [5]error
	s.Admin, errs[0] = user("admin", kube.AdminGroup)
	s.Own, errs[1] = user(kube.OwnUser, kube.AdminGroup)
	s.Collector, errs[2] = user(s.CollectorUser.UserName, s.CollectorUser.Groups...)
	s.Manager, errs[3] = user(s.ManagerUser.UserName, s.ManagerUser.Groups...)
	if nodes {
		s.Scheduler, errs[4] = user(kube.SchedulerUser, kube.AdminGroup)
	}
	return cmp.Or(errs[:]...)
}

// factsOf returns what the API server's flags say. ca is a CA that the server trusts for client
// certificates, or nil.
func factsOf(given flags.Given, ca *authority) flags.ServerFacts {
	facts := flags.ServerFacts{
		FeatureGates:      given.Values("feature-gates"),
		EmulatedVersion:   given.Values("emulated-version"),
		ServiceRanges:     given.Value("service-cluster-ip-range"),
		ServiceAccountKey: given.Value("service-account-signing-key-file"),
	}
	if ca != nil {
		facts.SigningCert, facts.SigningKey = ca.certFile, ca.keyFile
	}
	return facts
}
