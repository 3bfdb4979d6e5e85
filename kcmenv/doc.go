// Package kcmenv is controller-runtime's envtest with the real
// kube-controller-manager, so that deletions complete: namespaces go, owned
// objects are collected, and volume claims lose their finalizer.
//
// Changing the import is the whole migration:
//
//	import envtest "github.com/kcmenv/envtest-kcm/kcmenv"
//
// Only the namespace, garbage-collector and PVC-protection controllers run,
// unless [ControllerManager.Controllers] or KCM_CONTROLLERS says otherwise. Pods
// stay Pending, unless [Environment.Nodes] adds the real scheduler and simulated nodes.
//
// Binaries are looked for where envtest looks, and missing ones are fetched.
// However the test process ends, it leaves no process or temporary file behind.
// Whatever the controllers delete is logged, with the reason, through
// controller-runtime's logger. Package kcmtest adds a report for a test that fails.
package kcmenv
