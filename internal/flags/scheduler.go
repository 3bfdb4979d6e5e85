package flags

import (
	"fmt"
	"time"
)

// SchedulerBackOff is how long the scheduler lets a pod wait before it tries again. By default
// that grows to ten seconds, and nothing outside the scheduler shows how far it has grown.
const SchedulerBackOff = time.Second

// SchedulerConfig returns the content of kube-scheduler's configuration file. The stock rate limit
// would schedule only 50 pods a second.
func SchedulerConfig(kubeconfig string) []byte {
	return fmt.Appendf(nil, `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: %q, qps: 10000, burst: 10000}
leaderElection: {leaderElect: false}
podMaxBackoffSeconds: %.0f
`, kubeconfig, SchedulerBackOff.Seconds())
}

// Scheduler returns kube-scheduler's command line.
func Scheduler(configFile string, server ServerFacts) []string {
	args := []string{
		"--config=" + configFile, "--secure-port=0",
		// This enables the log line that shows the scheduler is ready, but no line for each pod.
		"--vmodule=server=3",
	}
	for _, gates := range server.FeatureGates {
		args = append(args, "--feature-gates="+gates)
	}
	for _, version := range server.EmulatedVersion {
		args = append(args, "--emulated-version="+version)
	}
	return args
}
