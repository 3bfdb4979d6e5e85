package flags

// Etcd returns the flags to add to etcd's. Without them, a single etcd member idles for up to a
// second before it elects itself leader.
func Etcd(given Given) map[string]string {
	if given.Decided("heartbeat-interval", "election-timeout") {
		return nil
	}
	return map[string]string{"heartbeat-interval": "10", "election-timeout": "100"}
}

// The API servers of this range of Kubernetes minor versions are known to accept --apiserver-count.
// The flag is deprecated, and --help does not list it.
const oldestCounting, newestCounting = 30, 38

// LeaveEstablishing returns the flags that make an API server wait five seconds before
// it establishes a CRD, so that kcm.Establisher can do so first. It returns none
// where they could do harm.
func LeaveEstablishing(given Given, minor int) map[string]string {
	// The only other use of --apiserver-count is in the master-count endpoint reconciler.
	if minor < oldestCounting || minor > newestCounting || given.Decided("apiserver-count") || given.Value("endpoint-reconciler-type") == "master-count" {
		return nil
	}
	return map[string]string{"apiserver-count": "2"}
}

// Audit returns the API server's flags for kcmenv's audit log.
func Audit(policyFile, logFile string) map[string]string {
	return map[string]string{
		"audit-policy-file": policyFile,
		"audit-log-path":    logFile,
		// The log is read as it is written, so rotated files only take up space.
		"audit-log-maxsize":   "100",
		"audit-log-maxbackup": "1",
	}
}

// AuditFlags returns the names of the flags that show that a caller has configured auditing.
func AuditFlags() []string {
	return []string{
		"audit-policy-file", "audit-log-path", "audit-log-mode", "audit-log-format", "audit-log-maxsize",
		"audit-log-maxbackup", "audit-log-truncate-enabled", "audit-webhook-config-file",
	}
}
