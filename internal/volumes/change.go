package volumes

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// Growing reports whether a bound claim asks for more than it has.
func Growing(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0
}

// Modifying reports whether a bound claim's status does not show the VolumeAttributesClass that it asks for.
func Modifying(claim *corev1.PersistentVolumeClaim) bool {
	wanted := ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
	differs := wanted != "" && wanted != ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, "")
	return claim.Status.Phase == corev1.ClaimBound && (differs || claim.Status.ModifyVolumeStatus != nil)
}

// A Change takes a claim and its volume through the stages of a resize or a modification. Each
// of its steps changes one of the two, or neither, and each stage must be written before the next.
type Change struct {
	Claim  *corev1.PersistentVolumeClaim
	Volume *corev1.PersistentVolume
	State  State
	// Offline is set if the volume has a file system, and no pod has it mounted.
	Offline bool
	// ClassMissing is set if the claim's VolumeAttributesClass does not exist.
	ClassMissing bool
	Now          metav1.Time

	// Warning is set once a step has failed.
	Warning *kubelet.Warning
}

// Grow takes one step. The driver grows the volume, and then a kubelet grows the file system. The stages
// are told apart by the conditions, since the other fields are not stored before Kubernetes 1.32.
func (c *Change) Grow() {
	wants := *c.Claim.Spec.Resources.Requests.Storage()
	switch {
	case !Growing(c.Claim):
	case c.Volume.Spec.Capacity.Storage().Cmp(wants) < 0:
		c.growVolume(wants)
	case ptr.Deref(c.Claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock:
		c.finishGrowth()
	default:
		c.growFileSystem()
	}
}

func (c *Change) growVolume(wants resource.Quantity) {
	status := &c.Claim.Status
	allocated, stored := status.AllocatedResources[corev1.ResourceStorage]
	retried := c.has(corev1.PersistentVolumeClaimControllerResizeError) && c.State != ResizeFailed
	switch {
	case !c.has(corev1.PersistentVolumeClaimResizing) || c.has(corev1.PersistentVolumeClaimFileSystemResizePending) || retried || stored && !allocated.Equal(wants):
		c.clearGrowth()
		c.add(corev1.PersistentVolumeClaimResizing, "")
		c.setStage(corev1.PersistentVolumeClaimControllerResizeInProgress)
		status.AllocatedResources = corev1.ResourceList{corev1.ResourceStorage: wants}
	case c.State == ResizeFailed:
		c.failGrowth(corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimControllerResizeInfeasible, "VolumeResizeFailed")
	case c.State != Resizing:
		c.Volume.Spec.Capacity[corev1.ResourceStorage] = wants
	}
}

func (c *Change) growFileSystem() {
	switch {
	case !c.has(corev1.PersistentVolumeClaimFileSystemResizePending):
		c.add(corev1.PersistentVolumeClaimFileSystemResizePending, "Waiting for user to (re-)start a pod to finish file system resize of volume on node.")
		c.setStage(corev1.PersistentVolumeClaimNodeResizePending)
	case c.State == FileSystemResizePending || c.Offline:
	case c.Claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] == corev1.PersistentVolumeClaimNodeResizePending:
		c.setStage(corev1.PersistentVolumeClaimNodeResizeInProgress)
	case c.State == ResizeFailed:
		c.failGrowth(corev1.PersistentVolumeClaimNodeResizeError, corev1.PersistentVolumeClaimNodeResizeInfeasible, "FileSystemResizeFailed")
	case c.State != Resizing:
		c.finishGrowth()
	}
}

func (c *Change) failGrowth(condition corev1.PersistentVolumeClaimConditionType, stage corev1.ClaimResourceStatus, reason string) {
	if c.has(condition) {
		return
	}
	message := "failed to expand pvc, because " + Asked
	c.add(condition, message)
	c.setStage(stage)
	c.Warning = &kubelet.Warning{Reason: reason, Message: message}
}

func (c *Change) finishGrowth() {
	c.clearGrowth()
	c.Claim.Status.Capacity = c.Volume.Spec.Capacity.DeepCopy()
}

func (c *Change) clearGrowth() {
	c.Claim.Status.AllocatedResourceStatuses = nil
	c.remove(corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError)
}

func (c *Change) setStage(stage corev1.ClaimResourceStatus) {
	c.Claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{corev1.ResourceStorage: stage}
}

// Modify takes one step toward the claim's VolumeAttributesClass.
func (c *Change) Modify() {
	status, wanted := &c.Claim.Status, ptr.Deref(c.Claim.Spec.VolumeAttributesClassName, "")
	underWay := corev1.ModifyVolumeStatus{TargetVolumeAttributesClassName: wanted, Status: corev1.PersistentVolumeClaimModifyVolumeInProgress}
	switch {
	case wanted == "" || wanted == ptr.Deref(status.CurrentVolumeAttributesClassName, ""):
		c.finishModifying()
	case c.ClassMissing:
		status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{TargetVolumeAttributesClassName: wanted, Status: corev1.PersistentVolumeClaimModifyVolumePending}
		c.Warning = &kubelet.Warning{Reason: "VolumeModifyFailed", Message: fmt.Sprintf("VolumeAttributesClass %q does not exist", wanted)}
	case !ptr.Equal(status.ModifyVolumeStatus, &underWay):
		status.ModifyVolumeStatus = &underWay
		c.add(corev1.PersistentVolumeClaimVolumeModifyingVolume, fmt.Sprintf("Modifying volume to %q is in progress.", wanted))
	case ptr.Deref(c.Volume.Spec.VolumeAttributesClassName, "") != wanted:
		c.Volume.Spec.VolumeAttributesClassName = &wanted
	default:
		status.CurrentVolumeAttributesClassName = &wanted
		c.finishModifying()
	}
}

func (c *Change) finishModifying() {
	c.Claim.Status.ModifyVolumeStatus = nil
	c.remove(corev1.PersistentVolumeClaimVolumeModifyingVolume)
}

func (c *Change) has(kind corev1.PersistentVolumeClaimConditionType) bool {
	return slices.ContainsFunc(c.Claim.Status.Conditions, func(condition corev1.PersistentVolumeClaimCondition) bool { return condition.Type == kind })
}

func (c *Change) add(kind corev1.PersistentVolumeClaimConditionType, message string) {
	c.remove(kind)
	c.Claim.Status.Conditions = append(c.Claim.Status.Conditions, corev1.PersistentVolumeClaimCondition{
		Type: kind, Status: corev1.ConditionTrue, Message: message, LastTransitionTime: c.Now,
	})
}

// remove leaves other conditions as they are, such as Unused from Kubernetes 1.37.
func (c *Change) remove(kinds ...corev1.PersistentVolumeClaimConditionType) {
	c.Claim.Status.Conditions = slices.DeleteFunc(c.Claim.Status.Conditions, func(condition corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains(kinds, condition.Type)
	})
}
