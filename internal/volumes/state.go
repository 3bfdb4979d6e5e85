// Package volumes decides what a CSI driver, its helpers and a kubelet would write into claims and
// volumes, if the storage behaved as a test has asked. It does no I/O.
package volumes

import (
	"fmt"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// Provisioner is the provisioner that a StorageClass must name to have its volumes simulated.
	Provisioner = "kcmenv/simulated"
	// Driver differs from the provisioner's name, because a CSI driver's name cannot hold a slash.
	Driver = "simulated.kcmenv"

	// StateAnnotation holds a State, on a claim or on its namespace.
	StateAnnotation = "kcmenv/volume-state"
)

// A State is how a test wants a claim's storage to behave.
type State string

// The states. Pending and ProvisioningFailed are about a claim that has no volume yet, and the last three about one that grows.
const (
	Ready                   State = "Ready"
	Pending                 State = "Pending"
	ProvisioningFailed      State = "ProvisioningFailed"
	Resizing                State = "Resizing"
	FileSystemResizePending State = "FileSystemResizePending"
	ResizeFailed            State = "ResizeFailed"
)

// ParseState parses a state, ignoring letter case and white space. It returns "" for a blank text.
func ParseState(text string) (State, error) {
	state, found := kubelet.Match(text, Ready, Pending, ProvisioningFailed, Resizing, FileSystemResizePending, ResizeFailed)
	if found || strings.TrimSpace(text) == "" {
		return state, nil
	}
	return "", fmt.Errorf("%q is not a volume state; use Ready, Pending, ProvisioningFailed, Resizing, FileSystemResizePending or ResizeFailed", text)
}

// StopsProvisioning reports whether the state keeps a claim from getting a volume.
func (s State) StopsProvisioning() bool { return s == Pending || s == ProvisioningFailed }

// StopsGrowth reports whether the state keeps a claim from growing.
func (s State) StopsGrowth() bool {
	return s == Resizing || s == FileSystemResizePending || s == ResizeFailed
}

// Asked is the cause of a failure that a state has asked for.
const Asked = "the annotation " + StateAnnotation + " says so"
