package flags

// Scheduler returns kube-scheduler's command line.
func Scheduler(kubeconfig string, server ServerFacts) []string {
	args := []string{
		"--kubeconfig=" + kubeconfig, "--secure-port=0", "--leader-elect=false",
		// The stock limit would schedule only 50 pods a second.
		"--kube-api-qps=10000", "--kube-api-burst=10000",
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
