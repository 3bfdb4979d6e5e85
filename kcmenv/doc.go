// Package kcmenv is controller-runtime's envtest with the real kube-controller-manager
// added, so that deletions complete: deleted namespaces disappear, owned objects are
// garbage-collected, and PersistentVolumeClaims lose their finalizer.
//
// To migrate from envtest, change only the import:
//
//	import envtest "github.com/kcmenv/envtest-kcm/kcmenv"
//
// Only the namespace, garbage-collector and PVC-protection controllers run, unless
// [ControllerManager.Controllers] or KCM_CONTROLLERS says otherwise. Pods stay Pending,
// unless [Environment.Nodes] adds the real scheduler and simulated nodes.
//
// kcmenv looks for binaries where envtest does, and downloads any that are missing. However
// the test process ends, it leaves no process or temporary file behind. Each deletion by
// the controllers is logged, with its reason, through controller-runtime's logger. Package
// kcmtest can also print a report when a test fails.
package kcmenv
