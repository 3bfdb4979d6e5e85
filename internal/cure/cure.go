// Package cure holds the "cures": the pieces of advice in error messages that name a Go field or
// method. A user of the kcmenv command has neither, so each piece has a second wording in terms of
// flags and variables.
package cure

import "strings"

// The advice, as worded for a Go test.
const (
	AddNodes       = "set Nodes or KCM_NODES"
	FinishPods     = "set FinishPodDeletion"
	FastNamespaces = "FastNamespaceDeletion removes that delay"
	NotForced      = "FinishPodDeletion does not apply to an existing cluster"
	WriteStatus    = "write its status with Status().Update"
	FreePod        = "call SetPodState with PodReady"
	FreeNamespace  = "call SetPodState on the namespace with PodReady"
	ExitPods       = "call SetPodState with PodExited(0)"
	BringBackNode  = "bring it back with SetNodeReady"
	EvictNow       = "kcmtest.LoseNode evicts it at once"
	ResumeGC       = "call ResumeGC"
	RaiseTimeout   = "raise ControlPlaneStartTimeout or KUBEBUILDER_CONTROLPLANE_START_TIMEOUT on a slow machine"
	DropVersions   = "leave the kind's other versions out of the Environment's Scheme"
	ExportLogs     = "ExportLogs writes them out"

	HoldHalfDeleted = "hold it with a finalizer of the test's, or call env.ControllerManager.PauseGC first"
	WaitByUID       = "delete the old owner with env.DeleteAndWait, or wait for its dependents with env.WaitForDeletion, which goes by UID"
	WaitForOwner    = "replace it with a wait, such as env.WaitForDeletion or env.DeleteAndWait"
	WaitForChildren = "delete the owner with env.DeleteAndWait, or wait for them with env.WaitForDeletion"
)

var shellWording = strings.NewReplacer(
	AddNodes, "give kcmenv --nodes or set KCM_NODES",
	FinishPods, "give kcmenv --finish-pod-deletion, or set KCM_FINISH_POD_DELETION=true",
	FastNamespaces, "--fast-namespace-deletion or KCM_FAST_NAMESPACE_DELETION=true removes that delay",
	NotForced, "is that node's kubelet running?",
	WriteStatus, "write its status with kubectl patch --subresource=status",
	FreePod, "annotate it with kcmenv/pod-state=Ready",
	FreeNamespace, "annotate the namespace with kcmenv/pod-state=Ready",
	ExitPods, "annotate them with kcmenv/pod-state=Exited:0",
	BringBackNode, "annotate that Node with kcmenv/node-state=Ready",
	EvictNow, "delete it to have that happen now",
	ResumeGC, "it resumes when the test that paused it ends",
	RaiseTimeout, "raise KUBEBUILDER_CONTROLPLANE_START_TIMEOUT on a slow machine",
	DropVersions, "have the suite install the CRD without it",
	ExportLogs, "--logs writes them out",

	HoldHalfDeleted, "hold it with a finalizer of the test's",
	WaitByUID, "wait until the old owner's dependents are gone",
	WaitForOwner, "replace it with a wait until the object is gone",
	WaitForChildren, "delete the owner, and wait until they are gone",
)

// ForShell replaces each piece of advice in text with its wording for the command's users.
func ForShell(text string) string { return shellWording.Replace(text) }
