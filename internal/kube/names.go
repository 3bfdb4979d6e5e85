package kube

// The users that the control plane's components act as.
const (
	APIServerUser = "system:apiserver"
	ManagerUser   = "system:kube-controller-manager"
	SchedulerUser = "system:kube-scheduler"
	// ControllerAccounts is the prefix of each controller's user name on a real cluster.
	ControllerAccounts = "system:serviceaccount:kube-system:"
	CollectorUser      = ControllerAccounts + "generic-garbage-collector"
	// NamespaceUser replaces ManagerUser under --use-service-account-credentials.
	NamespaceUser = ControllerAccounts + "namespace-controller"
	// OwnUser is the user of kcmenv's own requests.
	OwnUser = "kcmenv"

	// AdminGroup is allowed everything.
	AdminGroup = "system:masters"
)

// Names of what controllers put into every namespace.
const (
	DefaultAccount = "default"
	RootCAName     = "kube-root-ca.crt"
)

// ServiceAccountGroups returns the groups of a service account in a namespace.
func ServiceAccountGroups(namespace string) []string {
	return []string{"system:serviceaccounts", "system:serviceaccounts:" + namespace}
}
